"""Fills the compile cache with every program that a loaded model could need. It reads no weights."""

from ..caching.programs import Compiler, compile_all
from ..caching.store import Store
from ..errors import InputError
from ..runtime.cache import Memory, cache_calls, check_fit, device_memory, weight_bytes
from ..runtime.recipe import Recipe
from ..runtime.routes import make_step
from ..sharding.mesh import make_mesh
from ..wrappers.base import Target
from .slices import Slice

_RESERVED = 2**27  # for what the runtime keeps on a device. A guess that is too high only makes the cache smaller.


def target_devices(tpu: str | None, devices: int | None, store: Store, stages: int = 1) -> tuple[Compiler, Memory]:
    """For the named slice, or else for the devices here. The memory is as it would be before loading."""
    if not store.folder:
        raise InputError("The compile cache is turned off, so there is nowhere to keep the programs.")
    store.check_writable()
    if tpu is None:
        return Compiler.of(mesh := make_mesh(devices, stages=stages), store, absent=True), device_memory(mesh)
    chosen = Slice.named(tpu)
    compiler = Compiler.of(make_mesh(devices, chosen.devices, stages), store, absent=True)
    return compiler, Memory(chosen.memory, chosen.memory - _RESERVED)


def precompile(recipe: Recipe, target: Target, memory: Memory) -> int:
    """Return how many programs the cache did not have yet."""
    model, limits = recipe.build(recipe.source.config(), target)
    check_fit(model, memory.free)
    limits, pages = recipe.size_cache(model, limits, memory.free - weight_bytes(model))
    calls = make_step(model, limits).calls(pages)
    return compile_all([*calls, *cache_calls(model, pages, limits.page_size), *model.loading_calls()])
