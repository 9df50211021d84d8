"""Sizes and makes the KV cache."""

from bisect import bisect_right

import jax

from ..compile_cache.jit import Call
from ..errors import InputError
from ..table import in_units
from ..wrappers.base import CausalModel
from ..wrappers.cache_groups import CacheGroup
from .batch import BatchLimits
from .memory import bytes_on_each_device

_CPU_TOKENS = 8192
_NEAR = 0.9
# How many arrays the size of a step's logits may be alive at once: the step's, one in the making, the sampler's
# copy and the token counts.
_LOGITS_COPIES = 4


def weight_bytes(model: CausalModel) -> int:
    """The bytes of the weights on each device."""
    return bytes_on_each_device(model.param_store.shapes)


def check_fit(model: CausalModel, budget: int) -> None:
    """Raise unless each device's share of the weights fits in `budget` bytes."""
    needed = weight_bytes(model)
    if needed > budget:
        raise InputError(
            f"The weights need {in_units(needed)} on each of {model.mesh.size} device(s), where "
            f"{in_units(max(budget, 0))} is available: {in_units(needed - budget)} too much. "
            "Use more devices, quantization, or bfloat16 if the model is in float32."
        )
    if needed + state_bytes(model) > budget:
        raise InputError(
            f"The sequences' recurrent state needs {in_units(state_bytes(model))} on each device, "
            f"where the weights leave {in_units(budget - needed)}. Lower max_num_seqs."
        )


def paged_groups(model: CausalModel) -> list[CacheGroup]:
    """The cache groups that have a page table."""
    return [group for group in model.cache_groups if group.pages_held(1, 1)]


def pages_by_group(model: CausalModel, length: int, page_size: int) -> tuple[int, ...]:
    """The most pages that a sequence holds in each of `paged_groups`, on its way to `length` tokens."""
    return tuple(group.pages_held(length, page_size) for group in paged_groups(model))


def sequence_pages(model: CausalModel, limits: BatchLimits, length: int | None = None) -> int:
    """The most pages that a sequence holds in all groups together. `length` is `max_model_len` by default."""
    return sum(pages_by_group(model, limits.max_model_len if length is None else length, limits.page_size))


def token_capacity(model: CausalModel, limits: BatchLimits, pages: int) -> int:
    """How many tokens `pages` hold in sequences of the greatest length, or else the longest sequence that they hold."""
    longest = limits.pages_for(limits.max_model_len)
    if pages >= sequence_pages(model, limits):
        return pages * longest // sequence_pages(model, limits) * limits.page_size
    lengths = range(limits.page_size, (longest + 1) * limits.page_size, limits.page_size)
    return bisect_right(lengths, pages, key=lambda length: sequence_pages(model, limits, length)) * limits.page_size


def check_cache_fit(model: CausalModel, pages: int, page_size: int, free: int) -> None:
    """Raise unless each device's share of a cache of `pages` fits in `free` bytes."""
    needed = bytes_on_each_device(model.cache_shapes(pages, page_size))
    if needed > free:
        tokens = f"{pages // len(paged_groups(model)) * page_size:,} tokens"
        raise InputError(
            f"A cache of {tokens} needs {in_units(needed)} on each device, where {in_units(free)} is free. "
            "Ask for a smaller one, or use more devices."
        )


def page_bytes(model: CausalModel, page_size: int) -> int:
    """The bytes of one page on each device, over all its layers."""
    return bytes_on_each_device(model.cache_shapes(1, page_size)) - state_bytes(model)


def state_bytes(model: CausalModel) -> int:
    """What the cache takes on each device apart from its pages."""
    return bytes_on_each_device(model.cache_shapes(0, 16))


def size_state_pool(budget: int, model: CausalModel, limits: BatchLimits, checkpoints: bool) -> None:
    """Set the `slots` of a server's recurrent mixers: all that its sequences could hold, within half of `budget`.

    A sequence needs one slot, and one for each draft token. With `checkpoints` it needs up to two more. One is spare.
    """
    if model.has_state_table:
        each = 1 + limits.drafts + 2 * checkpoints
        affordable = max(budget, 0) // 2 // (state_bytes(model) // model.slots)
        unit = 2 ** max(affordable.bit_length() - 4, 0)  # free memory wavers, and each size has its own programs
        model.slots = max(min(each * limits.max_num_seqs + 1, affordable // unit * unit), each + 1)


def pages_within(budget: int, model: CausalModel, limits: BatchLimits) -> int:
    """How many pages to make in `budget` bytes on each device. A CPU's memory has other users, so it gets few."""
    size = page_bytes(model, limits.page_size)
    if not size:  # all its state is of fixed size
        return limits.pages_for(limits.max_model_len) * limits.max_num_seqs
    pages = max(budget - state_bytes(model), 0) // size
    if model.mesh.devices.flat[0].platform == "cpu":
        pages = min(pages, max(sequence_pages(model, limits), len(paged_groups(model)) * limits.pages_for(_CPU_TOKENS)))
    # Free memory wavers, and each size of cache has its own programs. So a size that has them stays, if it is near.
    entry = model.compiler.store.within("pages", limits)
    kept = entry.read()
    if kept and max(_NEAR * pages, sequence_pages(model, limits)) <= kept <= pages:
        return kept
    entry.write(pages)
    return pages


def logits_bytes(model: CausalModel, limits: BatchLimits) -> int:
    """The bytes to keep on each device for a step's logits and their copies."""
    return _LOGITS_COPIES * limits.max_num_seqs * (1 + limits.drafts) * model.vocab_size * 4


def serving_pages(budget: int, model: CausalModel, limits: BatchLimits, share: float = 1) -> int:
    """As `pages_within`, for a cache that takes that `share` of all the budget. vLLM keeps one page empty."""
    return pages_within(int((budget - logits_bytes(model, limits)) * share), model, limits) + 1


def cache_calls(model: CausalModel, pages: int, page_size: int) -> list[Call]:
    """The programs that make a cache's arrays, filled with zeros."""
    return list(map(model.options.compiler.zeros, model.cache_shapes(pages, page_size)))


def make_cache(model: CausalModel, pages: int, page_size: int) -> list[jax.Array]:
    return [make() for make in cache_calls(model, pages, page_size)]
