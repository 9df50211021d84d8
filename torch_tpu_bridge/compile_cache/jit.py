"""`jax.jit`, except that executables are kept on disk, and that a call which finds one traces nothing."""

import hashlib
import os
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pickle import PicklingError
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..compat import compile_afresh
from ..machine import Machine
from ..progress import counted, waiting
from .eviction import CacheWarning
from .store import DiskCache
from .xla_options import compiler_options, flags_in_force, with_known_options

_SETTINGS = (
    "default_matmul_precision default_prng_impl disable_most_optimizations enable_x64 memory_fitting_level"
    " optimization_level threefry_partitionable use_shardy_partitioner"
)
_MOST_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class XlaCompiler:
    """Makes the programs for one mesh. If its devices are `absent`, programs are kept and cannot be run."""

    mesh: Mesh
    store: DiskCache = DiskCache()  # noqa: RUF009
    absent: bool = False
    _zeros: dict[Any, "Jitted"] = field(default_factory=dict)

    @staticmethod
    def of(mesh: Mesh, store: DiskCache, absent: bool = False) -> "XlaCompiler":
        devices = [
            (d.device_kind, d.id, getattr(d, "coords", None), getattr(d, "num_cores", None)) for d in mesh.devices.flat
        ]
        platform = mesh.devices.flat[0].platform
        host = np._core._multiarray_umath.__cpu_features__ if platform == "cpu" else None  # type: ignore[attr-defined]
        if Machine.here().is_proxied:  # the compiler is the server's
            host = mesh.devices.flat[0].client.platform_version
        flags = flags_in_force(platform)
        settings = [jax.config.values[f"jax_{name}"] for name in _SETTINGS.split()]
        return XlaCompiler(mesh, store.within(devices, mesh.axis_sizes, host, flags, settings), absent)

    def within(self, *parts: Any) -> "XlaCompiler":
        """A compiler for programs that also depend on `parts`."""
        return XlaCompiler(self.mesh, self.store.within(*parts), self.absent)

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        """Compile with the options for these devices. With a compile cache of our own, JAX's is bypassed."""
        compile_with = partial(compile_afresh, lowered) if self.store.folder else lowered.compile
        return with_known_options(compile_with, compiler_options(self.platform))

    def put(self, array: np.ndarray) -> jax.Array:
        """The array, replicated. `device_put` would first compare it across hosts."""
        return jax.make_array_from_callback(array.shape, self.replicated, lambda _: array)

    def zeros(self, like: jax.ShapeDtypeStruct) -> "Call":
        sharding = like.sharding or self.replicated
        if sharding not in self._zeros:
            self._zeros[sharding] = self.jit(jnp.zeros, static=2, out_shardings=sharding)
        return Call(self._zeros[sharding], (like.shape, like.dtype))

    def jit(
        self, function: Callable[..., Any], *bound: Any, static: int = 0, by_content: bool = False, **options: Any
    ) -> "Jitted":
        """The one JIT. Results are replicated unless `out_shardings` says otherwise.

        Args:
            bound: The function's first arguments. This compiler's key must cover them.
            static: How many of the next arguments are static. They are known by their `repr`.
            by_content: Look executables up by the lowered program, for a function that no key covers. It is then
                traced in every process, and still compiled only once.
        """
        options = {"out_shardings": self.replicated, "static_argnums": range(static), **options}
        key = function.__module__, function.__qualname__, jax.tree.map(_spec, options["out_shardings"])
        return Jitted(self.within(key), jax.jit(partial(function, *bound), **options), static, by_content)


class ProgramMemory(NamedTuple):
    """What an executable needs on each device beside its arguments, in bytes, as the compiler reports it."""

    code: int
    while_running: int  # its temporaries and its new results

    @staticmethod
    def of(compiled: jax.stages.Compiled) -> "ProgramMemory":
        report: Any = compiled.memory_analysis()
        if report is None:  # a remote back end may give none
            warnings.warn("The compiler reports no memory for programs, so their needs are guessed.", stacklevel=1)
            return ProgramMemory(0, 0)
        results = max(report.output_size_in_bytes - report.alias_size_in_bytes, 0)
        return ProgramMemory(report.generated_code_size_in_bytes, report.temp_size_in_bytes + results)


def working_bytes(programs: Collection[ProgramMemory]) -> int:
    """What programs need on each device if all are loaded, and they run one at a time."""
    return sum(each.code for each in programs) + max((each.while_running for each in programs), default=0)


class Jitted:
    """A jitted function, and its executable for each kind of arguments. See `XlaCompiler.jit`."""

    def __init__(self, compiler: XlaCompiler, jitted: Any, static: int, by_content: bool) -> None:
        self._compiler = compiler
        self._jitted = jitted
        self._static = static
        self._by_content = by_content
        self.executables: dict[Hashable, jax.stages.Compiled] = {}
        self.memory: dict[Hashable, ProgramMemory] = {}
        self.futures: dict[Hashable, Future[None]] = {}  # of the compiles that `compile_all` did not wait for
        self._by_sharding: dict[Hashable, jax.stages.Compiled] = {}

    def __call__(self, *args: Any) -> Any:
        """Run the executable for these arguments.

        This is in every step, so it goes by the shardings as they are, and only a new one is put in normal form.
        """
        arrays = args[self._static :]
        key = args[: self._static], *[(x.shape, x.dtype, getattr(x, "sharding", None)) for x in _leaves(arrays)]
        executable = self._by_sharding.get(key)
        if executable is None:
            executable = self._executable(args)
            self._by_sharding[key] = executable
        return executable(*arrays)

    def trace(self, *args: Any) -> jax.stages.Traced:
        return self._jitted.trace(*self._abstract(args))

    def lower(self, *args: Any) -> jax.stages.Lowered:
        return self._jitted.lower(*self._abstract(args))

    def begin(self, *args: Any) -> Callable[[], None] | None:
        """Load the executable for such arguments. Failing that, trace, and return the rest of the work.

        If another thread has that work, the rest is to wait for it.
        """
        key = self._key(args)
        if key in self.executables:
            return None
        if future := self._future(key):
            return future.result
        args = self._abstract(args)
        arrays = [(x.shape, x.dtype, _spec(x.sharding)) for x in jax.tree.leaves(args[self._static :])]
        entry = self._compiler.store.within(args[: self._static], arrays)
        lowered = None
        if self._by_content and entry.folder:
            lowered = self._jitted.lower(*args)
            entry = entry.within(_content_hash(lowered))
        if kept := entry.read():
            serialized, self.memory[key] = kept
            if self._compiler.absent or self._load(key, serialized):
                return None
        lowered = lowered or self._jitted.lower(*args)

        def finish() -> None:
            compiled = self._compiler.compile(lowered)
            self.executables[key] = compiled
            self.memory[key] = ProgramMemory.of(compiled)
            if entry.folder:
                _keep(entry, compiled, self.memory[key])

        return finish

    def _executable(self, args: tuple[Any, ...]) -> jax.stages.Compiled:
        key = self._key(args)
        if key not in self.executables:
            with waiting("Compiling"):
                if finish := self.begin(*args):
                    finish()
        return self.executables[key]

    def _future(self, key: Hashable) -> Future[None] | None:
        future = self.futures.get(key)
        return future if future and not future.cancelled() else None

    def _load(self, key: Hashable, kept: tuple[Any, ...]) -> bool:
        devices = list(self._compiler.mesh.devices.flat)
        try:
            where = {"backend": devices[0].client, "execution_devices": devices}
            self.executables[key] = serialize_executable.deserialize_and_load(*kept, **where)
        except Exception as error:  # each back end has its own
            warnings.warn(f"A kept program cannot be loaded, and is compiled again: {error}", CacheWarning, 1)
        return key in self.executables

    def _key(self, args: tuple[Any, ...]) -> Hashable:
        """What tells executables apart."""
        leaves = _leaves(args[self._static :])
        return args[: self._static], *((x.shape, x.dtype, _spec(getattr(x, "sharding", None))) for x in leaves)

    def _abstract(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        def abstract(x: Any) -> jax.ShapeDtypeStruct:
            spec = PartitionSpec(*_spec(getattr(x, "sharding", None)))
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(self._compiler.mesh, spec))

        return *args[: self._static], *jax.tree.map(abstract, args[self._static :])


class Call(NamedTuple):
    """A jitted function and its arguments, among which arrays may be given by their shapes."""

    function: Jitted
    args: tuple[Any, ...]

    def __call__(self) -> Any:
        return self.function(*self.args)

    @property
    def key(self) -> tuple[Jitted, Hashable]:
        """A key that is equal for calls that have the same executable."""
        return self.function, self.function._key(self.args)

    @property
    def future(self) -> Future[None] | None:
        """Its compile, if `compile_all` has left that for later."""
        return self.function._future(self.function._key(self.args))

    @property
    def memory(self) -> ProgramMemory:
        """The memory of its executable, which must have been made."""
        return self.function.memory[self.function._key(self.args)]


def compile_all(calls: Iterable[Call], later: Iterable[Call] = ()) -> int:
    """Make each call's executable, and return how many were new. XLA runs in threads while the next is traced.

    Those of `later` are loaded or traced here too, but their compiles queue behind the rest, and are not waited for.
    """
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE))
    try:
        begun = (function.begin(*args) for function, args in {call.key: call for call in calls}.values())
        with waiting("Tracing"):
            pending = [pool.submit(finish) for finish in begun if finish]
            for function, args in later:
                if finish := function.begin(*args):
                    function.futures[function._key(args)] = pool.submit(finish)
        for future in counted(pending, "Compiling", "programs"):
            future.result()
    except BaseException:
        pool.shutdown(cancel_futures=True)
        raise
    pool.shutdown(wait=False)
    return len(pending)


def _keep(entry: DiskCache, compiled: jax.stages.Compiled, memory: ProgramMemory) -> None:
    try:
        with suppress(AttributeError, PicklingError):  # it calls back into Python, as Pallas's interpreter does
            entry.write((serialize_executable.serialize(compiled), memory))
    except jax.errors.JaxRuntimeError as error:  # a remote back end may not hand its executables over
        warnings.warn(f"Programs cannot be kept, so the next start compiles them again: {error}", CacheWarning, 1)


def _content_hash(lowered: Any) -> str:
    """A hash of a program's text and of its large constants, which JAX keeps apart from the text."""
    found = hashlib.sha256(lowered.as_text().encode())
    for constant in lowered._lowering.const_args:
        found.update(np.asarray(constant).tobytes())
    return found.hexdigest()


def _leaves(arrays: tuple[Any, ...]) -> list[Any]:
    """The arrays that a key covers. A dict is left out: it has weights, or arrays whose shapes follow the rest."""
    return jax.tree_util.default_registry.flatten([arg for arg in arrays if not isinstance(arg, dict)])[0]


def _spec(sharding: Any) -> tuple[Any, ...]:
    """A sharding's spec in normal form. What is on the host is replicated, and so is everything on a single device."""
    spec = tuple(sharding.spec) if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1 else ()
    while spec and spec[-1] is None:
        spec = spec[:-1]
    return spec
