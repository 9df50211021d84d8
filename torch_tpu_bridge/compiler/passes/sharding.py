"""Chooses a layout for every value of a program.

Attention wants its operands by heads, and a ROW weight wants its input in parts. Those wishes travel back through
reshapes, rotations, activations and slices until a COLUMN weight can grant them for free. That is how a fused weight
comes to be split piece by piece, and a bias like its weight. A wish that cannot travel costs a collective, and never
correctness.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...parallel.layout import Layout, even
from .. import sharding_rules
from ..axes import is_lookup, subscripts
from ..ir import Node, Program, Value
from ..matmuls import MATMULS, routers
from ..sharding_roles import Role
from ..sharding_rules import NodeSharding


@dataclass(frozen=True)
class ShardingPlan:
    layouts: dict[Value, Layout | None]
    splits: dict[Node, NodeSharding]

    def trait(self, part: Node | Value) -> Hashable:
        """Equal for nodes, or for values, that are split alike."""
        if isinstance(part, Value):
            return self.layouts.get(part)
        return replace(self.splits[part], operands=tuple(self.splits[part].operands))


class _Piece(NamedTuple):
    """A wish for some of the entries of an axis, in the form of a `Layout`'s index."""

    axis: int
    entries: np.ndarray


type _Constraint = Layout | _Piece | None


def make_plan(program: Program, roles: Mapping[Value, Role], devices: int, by_expert: bool = False) -> ShardingPlan:
    """`roles` covers the weights. The last product is the head, and no layer follows that could want its result.

    If `by_expert`, each device holds whole experts, and not a part of every one.
    """
    if by_expert and not any(node.name == "grouped_matmul" for node in program.nodes):
        raise InputError("Expert parallelism needs a mixture of experts, and this model has none.")
    if devices == 1:
        return ShardingPlan({}, {node: sharding_rules.unsplit(node) for node in program.nodes})
    roles, offers = _look_ahead(program, roles, devices)
    constraints: dict[Value, list[_Constraint]] = defaultdict(list)
    special = dict.fromkeys(routers(program), Role.REPLICATED) | {program.last_matmul(): Role.COLUMN}

    splits = sharding_rules.by_expert(program, devices) if by_expert else {}
    for node in reversed(program.nodes):
        constrained = any(constraints[value] for value in node.outputs)
        want = _settle(node.outputs[0], constraints[node.outputs[0]], devices)
        if node in splits:
            pass
        elif node.name == "attention":
            splits[node] = sharding_rules.by_attention_heads(node, devices)
        elif split := _for_weight(node, want, roles, offers, devices, special.get(node)):
            splits[node] = split
        elif want and (taken := sharding_rules.cut(node, want.axis)):
            constraints[node.inputs[0]].append(_Piece(want.axis, taken.start + want.index * taken.step))
        elif want or (constrained and node.name != "reduce_sum"):  # a sum takes its operand as it comes
            splits[node] = (want and sharding_rules.giving(node, want)) or sharding_rules.unsplit(node)
        if node in splits:
            for value, layout in zip(node.inputs, splits[node].operands, strict=True):
                constraints[value].append(layout)

    layouts = {value: _settle(value, constraints[value], devices) for value in program.inputs if value in roles}
    for node in program.nodes:
        splits[node] = splits.get(node) or _follow(node, layouts) or sharding_rules.unsplit(node)
        layouts.update(dict.fromkeys(node.outputs, splits[node].result))
    return ShardingPlan(layouts, splits)


def _follow(node: Node, layouts: Mapping[Value, Layout | None]) -> NodeSharding | None:
    options = (
        sharding_rules.taking(node, i, layout) for i, value in enumerate(node.inputs) if (layout := layouts.get(value))
    )
    return next(filter(None, options), None)


def _look_ahead(
    program: Program, roles: Mapping[Value, Role], devices: int
) -> tuple[dict[Value, Role], dict[Value, Layout | None]]:
    """Carry roles through casts and transposes of weights, and attention's layout on to the product that sums it."""
    known = dict(roles)
    offers: dict[Value, Layout | None] = {}
    for node in program.nodes:
        if len(node.inputs) == 1 and node.inputs[0] in known:
            known[node.outputs[0]] = known[node.inputs[0]]
        if (
            split := sharding_rules.by_attention_heads(node, devices)
            if node.name == "attention"
            else _follow(node, offers)
        ):
            offers[node.outputs[0]] = split.result
    return known, offers


def _for_weight(
    node: Node,
    want: Layout | None,
    roles: Mapping[Value, Role],
    offers: Mapping[Value, Layout | None],
    devices: int,
    by_use: Role | None,
) -> NodeSharding | None:
    """The split of a product with a weight, or of a lookup in one. `by_use` overrules the general rule."""
    sides = [side for side, value in enumerate(node.inputs[:2]) if value in roles]
    if len(sides) != 1 or not (node.name in MATMULS or (is_lookup(node) and sides == [0])):
        return None
    rule, weight, data = subscripts(node), node.inputs[sides[0]], node.inputs[1 - sides[0]]
    role, labels = roles[weight], rule.operands[sides[0]]
    columns = [label for label in labels if label in rule.result and not is_lookup(node)]
    if node.name == "grouped_matmul":  # a `tp_plan` may deal out whole experts, and we split each
        role = Role.BY_USE
    elif by_use and role is Role.BY_USE:
        role = by_use
    if role is not Role.ROW and want and rule.result[want.axis] in columns:
        return sharding_rules.giving(node, want)
    if role is Role.REPLICATED or not (columns or rule.summed):
        return sharding_rules.unsplit(node)
    label = columns[0] if (role is Role.COLUMN and columns) or not rule.summed else rule.summed[0]
    offer = offers.get(data)
    if offer and rule.operands[1 - sides[0]][offer.axis] == label:
        return sharding_rules.along(node, label, offer)
    return sharding_rules.along(node, label, even(0, weight.shape[labels.index(label)], devices))


def _settle(value: Value, constraints: list[_Constraint], devices: int) -> Layout | None:
    """The layout that pleases every user of `value`, if there is one."""
    pieces = [constraint for constraint in constraints if isinstance(constraint, _Piece)]
    if not pieces:
        agreed = constraints and all(constraint == constraints[0] for constraint in constraints)
        return constraints[0] if agreed and isinstance(constraints[0], Layout) else None
    axis, size = pieces[0].axis, value.shape[pieces[0].axis]
    if len(pieces) < len(constraints) or any(piece.axis != axis for piece in pieces):
        return None
    wanted = np.concatenate([np.unique(piece.entries) for piece in pieces])
    rest = np.setdiff1d(np.arange(size), wanted)
    if len(wanted) + len(rest) > size:  # the pieces overlap
        return None
    parts = [*(piece.entries for piece in reversed(pieces)), rest[even(axis, len(rest), devices).index]]
    return Layout(axis, size, np.concatenate(parts, 1))
