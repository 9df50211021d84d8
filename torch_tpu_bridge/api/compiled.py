"""`compile`: a view of a module whose calls, and whose submodules' calls, run as jitted JAX."""

import copy
import warnings
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from ..compile_cache.jit import XlaCompiler
from ..compile_cache.store import CacheOption, DiskCache
from ..errors import InputError, UnsupportedError
from ..ops.dispatch import is_tracing, tracing
from ..ops.jax_calls import jax_calls_on_host
from ..parallel.joining import join
from ..parallel.mesh import AXIS, DATA, make_mesh
from ..runtime.autograd import AutogradExecutor
from ..runtime.gradients import NO_GRADIENTS, is_being_trained
from ..runtime.graph_breaks import ClassForward, is_running, run_with_hooks
from ..runtime.module_executor import ModuleExecutor
from ..tracing.hooks import has_user_hooks
from .jax_arrays import ArrayArguments, apart_from_caller, generate_on_arrays
from .paged_generate import PagedGenerate


def compile[M: torch.nn.Module](
    module: M,
    *,
    tensor_parallel: int | None = 1,
    data_parallel: int = 1,
    gradients: bool = False,
    compile_cache: CacheOption = True,
) -> M:
    """Run any module through XLA. The result takes and returns what `module` does, with tensors on the CPU.

    Given JAX arrays or torchax tensors, it returns those. It shares its weights and attributes with `module`, and
    has its methods: `generate` and `transformers.pipeline` work. Programs are compiled at the first calls that need
    them. Forward hooks run on the host at every call.

    Args:
        tensor_parallel: How many devices to shard the weights over. `None` means all.
        data_parallel: How many replicas to split each batch over. Each has `tensor_parallel` devices.
        gradients: Whether results take part in autograd. If not, `backward` raises where an input requires them.
        compile_cache: A folder for compiled programs, True for the default one, or False. Trust it as you would code.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"compile takes a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(gradients, bool):
        raise InputError(f"gradients is {gradients!r}, but it must be True or False.")
    check_traceable(module)
    join()
    module = getattr(module, "_uncompiled", module)
    compiler = XlaCompiler.of(make_mesh(tensor_parallel, replicas=data_parallel), DiskCache.at(compile_cache))
    executor = AutogradExecutor(compiler) if gradients else ModuleExecutor(compiler)
    views: dict[torch.nn.Module, Any] = {}
    view = _view(module, executor, views)
    # Its class is in a cycle, as all classes are, and the devices' memory should not wait for the collector.
    weakref.finalize(views.pop(module), executor.release)
    return view


def check_traceable(module: torch.nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise UnsupportedError("TorchScript modules cannot be traced. Compile the module that was scripted.")
        if any(map(torch.nn.parameter.is_lazy, part.parameters(recurse=False))):
            raise InputError(f"{type(part).__name__} has no weights yet. Call the module once before compiling it.")


def _view(module: Any, executor: ModuleExecutor, views: dict[torch.nn.Module, Any]) -> Any:
    """The compiled view of a module, which shares its attributes.

    Methods such as `generate` find submodules by attribute, and so call the compiled ones.
    """
    if module in views:
        return views[module]
    kind: Any = type(module)
    unwrapped = ClassForward(module)

    @wraps(kind.forward)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _run(executor, module, module, args, kwargs)

    @wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The compiled `forward`. As in PyTorch, it skips the module's own hooks."""
        if "forward" in vars(module):  # a wrapper has taken this method's place, and is calling it
            return _run(executor, unwrapped, unwrapped.forward, args, kwargs)
        return _run(executor, module, lambda *args, **kwargs: module.forward(*args, **kwargs), args, kwargs)

    def attribute(self: Any, name: str) -> Any:
        found = kind.__getattr__(self, name)
        return _view(found, executor, views) if isinstance(found, torch.nn.Module) else found

    def assign(self: Any, name: str, value: Any) -> None:
        setattr(module, name, getattr(value, "_uncompiled", value) if isinstance(value, torch.nn.Module) else value)

    def another(cls: type, *args: Any, **kwargs: Any) -> Any:
        """Make a plain module, since what a slice or `from_pretrained` makes is not a view."""
        return kind(*args, **kwargs)

    def again(other: torch.nn.Module) -> Any:
        return compile(
            other,
            tensor_parallel=executor.mesh.shape[AXIS],
            data_parallel=executor.mesh.shape.get(DATA, 1),
            gradients=isinstance(executor, AutogradExecutor),
            compile_cache=executor.compiler.store.folder or False,
        )

    def reduce(self: Any, protocol: int) -> Any:
        shape = executor.mesh.shape
        has_cache = executor.compiler.store.folder is not None
        gradients = isinstance(executor, AutogradExecutor)
        return _compile_again, (module, shape[AXIS], has_cache, shape.get(DATA, 1), gradients)

    members: dict[str, Any] = {
        "forward": forward,
        "__call__": call,
        "__getattr__": attribute,
        "__setattr__": assign,
        "__new__": another,
        "__reduce_ex__": reduce,
        "__copy__": lambda self: again(module),
        "__deepcopy__": lambda self, memo: again(copy.deepcopy(module, memo)),
    }
    if hasattr(kind, "generate"):
        members["generate"] = _generate_method(kind, executor)
    if hasattr(kind, "_sample"):
        members["_sample"] = _sample_method(kind, PagedGenerate(module, executor))
    if isinstance(getattr(kind, "device", None), property):
        members["device"] = property(lambda self: _device_of(module))
    identity = {"__module__": kind.__module__, "_uncompiled": property(lambda self: module)}
    view = object.__new__(type(kind)(kind.__name__, (kind,), members | identity))
    views[module] = view
    object.__setattr__(view, "__dict__", vars(module))
    return view


def _generate_method(kind: Any, executor: ModuleExecutor) -> Callable[..., Any]:
    @wraps(kind.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return kind.generate(self, *args, **kwargs)
        with apart_from_caller(), executor.generating():
            return generate_on_arrays(partial(kind.generate, self), args, kwargs, executor.copies)

    return generate


def _sample_method(kind: Any, paged: PagedGenerate) -> Callable[..., Any]:
    """The view's `_sample`: the loop in which `generate` ends, for greedy search and sampling."""

    @wraps(kind._sample)
    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = None if is_tracing() else paged(*args, **kwargs)
        return kind._sample(self, *args, **kwargs) if result is None else result

    return sample


def _device_of(module: Any) -> torch.device:
    """The device that the view reports.

    `generate` and pipelines make their tensors on a model's device, which must be one that needs no torchax.
    """
    return torch.device("cpu") if module.device.type == "jax" else module.device


def _run(
    executor: ModuleExecutor, module: Any, eager: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if is_tracing() or is_running(module):
        return eager(*args, **kwargs)
    gradients = isinstance(executor, AutogradExecutor)
    if not gradients and is_being_trained(module):
        warnings.warn(
            f"{type(module).__name__} is in training mode, but {NO_GRADIENTS}, so its parameters will get none. "
            "Compile it with gradients=True. For inference, call eval() or use torch.no_grad().",
            stacklevel=3,
        )
    with apart_from_caller():
        arguments = ArrayArguments(args, kwargs, executor.copies)
        with arguments.as_tensors(trained=module.parameters() if gradients else ()) as (args, kwargs):
            if has_user_hooks(module):
                with jax_calls_on_host(tracing, gradients):
                    result = run_with_hooks(executor, module, eager, args, kwargs)
            else:
                result = executor.run(module, args, kwargs)
        return arguments.finish(result)


def _compile_again(
    module: torch.nn.Module, devices: int, compile_cache: bool = True, replicas: int = 1, gradients: bool = False
) -> torch.nn.Module:
    """Compile a module as it is unpickled. A pickle names no folder to load executables from, so it is the default."""
    return compile(
        module, tensor_parallel=devices, data_parallel=replicas, gradients=gradients, compile_cache=compile_cache
    )
