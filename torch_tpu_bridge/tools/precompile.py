"""Fills the compile cache with every program that a loaded model could need. It reads no weights."""

from ..compile_cache.jit import XlaCompiler, compile_all
from ..compile_cache.store import DiskCache
from ..errors import InputError
from ..parallel.mesh import make_mesh
from ..runtime.cache import cache_calls, check_fit, weight_bytes
from ..runtime.config import EngineConfig
from ..runtime.fork import CacheCopier
from ..runtime.memory import DeviceMemory, device_memory
from ..runtime.routes import make_step
from ..wrappers.options import CompileOptions
from .slices import Slice

_RESERVED = 2**27  # for what the runtime keeps on a device. A guess that is too high only makes the cache smaller.


def target_devices(
    tpu: str | None, devices: int | None, store: DiskCache, stages: int = 1
) -> tuple[XlaCompiler, DeviceMemory]:
    """The compiler and the memory of the named slice, or else of the devices here.

    The memory is as it would be before loading.
    """
    if not store.folder:
        raise InputError("The compile cache is turned off, so there is nowhere to keep the programs.")
    store.check_writable()
    if tpu is None:
        mesh = make_mesh(devices, stages=stages)
        return XlaCompiler.of(mesh, store, absent=True), device_memory(mesh)
    chosen = Slice.named(tpu)
    compiler = XlaCompiler.of(make_mesh(devices, chosen.devices, stages), store, absent=True)
    return compiler, DeviceMemory(chosen.memory, chosen.memory - _RESERVED)


def precompile(engine_config: EngineConfig, options: CompileOptions, memory: DeviceMemory) -> int:
    """Compile every program of the model into the compile cache, and return how many were new."""
    model, limits = engine_config.build(engine_config.source.config(), options)
    check_fit(model, memory.free)
    limits, pages = engine_config.size_cache(model, limits, memory.free - weight_bytes(model))
    step = make_step(model, limits)
    calls = [*step.calls(pages), CacheCopier(step).call(pages)]
    return compile_all([*calls, *cache_calls(model, pages, limits.page_size), *model.loading_calls()])
