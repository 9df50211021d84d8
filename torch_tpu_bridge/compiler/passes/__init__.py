"""The passes, in order. Each is a function from a program to a program, and may reuse the one that it is given."""

from collections.abc import Callable

from ...errors import InputError
from ..ir import Program
from .encoder import split_encoder
from .fuse_experts import fuse_experts
from .head import check_head, mark_head
from .kv_cache import assign_kv_cache, assign_stages
from .loops import roll_loops
from .lora import add_lora
from .options import PassOptions
from .quantize import quantize_weights
from .sharding import shard
from .token_axes import mark_token_axes, number_by_position

type Pass = Callable[[Program, PassOptions], Program]

TRACE = "trace"  # stands for the program before any pass
PASSES: tuple[Pass, ...] = (
    number_by_position,
    mark_head,
    mark_token_axes,
    check_head,
    shard,
    assign_kv_cache,
    quantize_weights,
    add_lora,
    fuse_experts,
    split_encoder,
    roll_loops,
    assign_stages,
)


def run_passes(program: Program, options: PassOptions, until: str | None = None) -> Program:
    """Compile a traced model for the paged route. With `until`, stop after the pass of that name."""
    names = [TRACE, *(each.__name__ for each in PASSES)]
    check_pass_name(until, names)
    for each in PASSES[: names.index(until) if until else None]:
        program = each(program, options)
    return program


def check_pass_name(name: str | None, names: list[str]) -> None:
    if name is not None and name not in names:
        raise InputError(f"This model's route has no pass named {name!r}. It has {', '.join(names)}.")
