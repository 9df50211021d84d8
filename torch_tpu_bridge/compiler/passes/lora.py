"""Makes room for LoRA adapters in a planned program.

Each factor is split as its weight is, so an adapter's share joins the weight's own sum, and adds no collective.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from ..axes import is_lookup
from ..ir import Node, Program, Value
from .sharding import ShardingPlan

ADAPTERS = "adapters"  # the extra that numbers each token's adapter from 1


class LoRASlots(NamedTuple):
    """For `places` adapters of up to `rank`. If there are `modules`, only in those whose names end so."""

    places: int
    rank: int
    modules: tuple[str, ...] | None = None

    def covers(self, weight: str) -> bool:
        return self.modules is None or any(f".{weight}".endswith(f".{name}.weight") for name in self.modules)


def factor_names(weight: str, lookup: bool) -> tuple[str, str]:
    """A tied weight has one pair as the embeddings and another as the head."""
    use = f"{weight} as a {'table' if lookup else 'matrix'}"
    return f"(down, {use})", f"(up, {use})"


def attach(
    program: Program, plan: ShardingPlan, sources: dict[Value, str], room: LoRASlots, adapters: Value
) -> dict[Value, str]:
    """Give each product with a matrix in `sources`, and each lookup in one, `adapters` and two new factors.

    The first is the weight with its outputs replaced by the adapters' ranks, and the second is `[ranks, outputs]`.
    """
    factors, width = dict[str, Value](), room.places * room.rank
    for node in program.nodes:
        if node.name == "convert_element_type" and node.inputs[0] in sources:
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif (found := _matrix(node, adapters.shape[0])) and (weight := node.inputs[found[0]]) in sources:
            (side, outputs), split, pair = found, plan.splits[node], factor_names(sources[weight], is_lookup(node))
            layout, down = split.operands[side], (width, weight.shape[1]) if outputs == 0 else (weight.shape[0], width)
            layouts = (None, layout.on(1)) if layout and layout.axis == outputs else (layout, None)
            for name, shape, each in zip(pair, (down, (width, weight.shape[outputs])), layouts, strict=True):
                plan.layouts.setdefault(factors.setdefault(name, Value(shape, weight.dtype)), each)
            node.params = node.params | {"low_rank": room.rank}
            node.inputs = [*node.inputs, *(factors[name] for name in pair), adapters]
            plan.splits[node] = replace(split, operands=[*split.operands, *layouts, None])
    return {value: name for name, value in factors.items()}


def _matrix(node: Node, tokens: int) -> tuple[int, int] | None:
    """Which operand is a matrix that each token goes through, and which of its axes has the outputs."""
    out = node.outputs[0]
    if out.token_axis is None or out.shape[out.token_axis] != tokens or not jnp.issubdtype(out.dtype, jnp.floating):
        return None
    if is_lookup(node) and len(node.inputs[0].shape) == 2:
        return 0, 1
    if node.name == "dot_general" and len(node.inputs[1].shape) == 2:
        (_, summed), (_, batched) = node.params["dimension_numbers"]
        return (1, 1 - summed[0]) if len(summed) == 1 and not batched else None
    return None
