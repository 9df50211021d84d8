"""Chooses a layout for every value of a program, for tensor and expert parallelism.

Attention needs its operands partitioned by heads, and a row-parallel weight needs its input partitioned. These sharding
constraints propagate backward through reshapes, rotations, activations and slices, until a column-parallel weight meets
them for free. That is how a fused weight comes to be sharded piece by piece, and a bias like its weight. A constraint
that cannot propagate costs a collective, and never correctness.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...errors import UnsupportedError
from ...parallel.layout import Layout, even
from .. import sharding_rules
from ..axes import is_lookup, subscripts
from ..ir import Node, NodeSharding, Program, Value
from ..matmuls import head_matmuls, is_matmul, routers
from ..primitives.moe import expert_parallel_shardings
from ..primitives.paged_attention import GroupedMixer
from ..primitives.record import PagedMixer, record_of, token_mixers
from ..sharding_roles import Role
from .head import head_input
from .options import PassOptions


class _Piece(NamedTuple):
    """A constraint on some of the entries of an axis, in the form of a `Layout`'s index."""

    axis: int
    entries: np.ndarray


type _Constraint = Layout | _Piece | None
type _Constraints = dict[Value, list[_Constraint]]


def shard(program: Program, options: PassOptions) -> Program:
    """Set each node's `sharding` and each value's `layout`. On one device, all stay None."""
    devices = options.devices
    fixed = expert_parallel_shardings(program, devices) if options.expert_parallel else {}
    if devices == 1:
        return program
    if options.attention_groups > 1:
        _mark_attention_groups(program, options.attention_groups)
    for node in program.nodes:
        if (record := record_of(node)) and (sharding := record.sharding(node, devices)):
            fixed[node] = sharding
    roles = _roles(program, options)

    chosen, constraints = _propagate_backward(program, fixed, roles, devices)
    layouts = {weight: _settle(weight, constraints[weight], devices) for weight in roles}
    for node in program.nodes:
        node.sharding = chosen.get(node) or _follow(node, layouts) or sharding_rules.replicated(node)
        layouts.update(dict.fromkeys(node.outputs, node.sharding.result))
    for value, layout in layouts.items():
        value.layout = layout
    return program


def _mark_attention_groups(program: Program, groups: int) -> None:
    """Tell each paged mixer the number of attention groups.

    A recurrent mixer takes no part: its state is partitioned by heads over all the devices.
    """
    for node, mixer in token_mixers(program):
        if isinstance(mixer, GroupedMixer):
            node.params = node.params | {"attention_groups": groups}
        elif isinstance(mixer, PagedMixer):
            raise UnsupportedError(f"Its token mixer {mixer.name} cannot run in attention groups")


def _roles(program: Program, options: PassOptions) -> dict[Value, Role]:
    hidden_size = head_input(program).shape[-1]
    roles = {value: options.roles.get(name, Role.REPLICATED) for name, value in program.weights.items()}
    for weight in [weight for weight, role in roles.items() if role is Role.UNLISTED]:
        roles[weight] = Role.BY_USE if max(weight.shape, default=0) > hidden_size else Role.REPLICATED
    return roles


def _propagate_backward(
    program: Program, fixed: Mapping[Node, NodeSharding], roles: Mapping[Value, Role], devices: int
) -> tuple[dict[Node, NodeSharding], _Constraints]:
    """The shardings that the nodes' readers call for, and the constraints on each value."""
    roles, offers = _look_ahead(program, fixed, roles)
    # No layer follows the head that could constrain its result.
    special = dict.fromkeys(routers(program), Role.REPLICATED) | dict.fromkeys(head_matmuls(program), Role.COLUMN)
    chosen = dict(fixed)
    constraints: _Constraints = defaultdict(list)
    for node in reversed(program.nodes):
        constrained = any(constraints[value] for value in node.outputs)
        wanted = _settle(node.outputs[0], constraints[node.outputs[0]], devices)
        if node in fixed:
            pass
        elif sharding := _for_weight(node, wanted, roles, offers, devices, special.get(node)):
            chosen[node] = sharding
        elif wanted and (taken := sharding_rules.cut(node, wanted.axis)):
            constraints[node.inputs[0]].append(_Piece(wanted.axis, taken.start + wanted.index * taken.step))
        elif wanted or (constrained and node.name != "reduce_sum"):  # a sum takes its operand as it comes
            chosen[node] = (wanted and sharding_rules.giving(node, wanted)) or sharding_rules.replicated(node)
        if node in chosen:
            for value, layout in zip(node.inputs, chosen[node].operands, strict=True):
                constraints[value].append(layout)
    return chosen, constraints


def _follow(node: Node, layouts: Mapping[Value, Layout | None]) -> NodeSharding | None:
    """The first sharding that takes one of the node's operands with no resharding."""
    for side, value in enumerate(node.inputs):
        layout = layouts.get(value)
        if layout and not layout.is_replicated and (sharding := sharding_rules.taking(node, side, layout)):
            return sharding
    return None


def _look_ahead(
    program: Program, fixed: Mapping[Node, NodeSharding], roles: Mapping[Value, Role]
) -> tuple[dict[Value, Role], dict[Value, Layout | None]]:
    """Carry roles through casts and transposes of weights, and a token mixer's layout on to the matmul that sums it."""
    known = dict(roles)
    offers: dict[Value, Layout | None] = {}
    for node in program.nodes:
        if len(node.inputs) == 1 and node.inputs[0] in known:
            known[node.outputs[0]] = known[node.inputs[0]]
        if sharding := fixed.get(node) or _follow(node, offers):
            offers[node.outputs[0]] = sharding.result
    return known, offers


def _for_weight(
    node: Node,
    want: Layout | None,
    roles: Mapping[Value, Role],
    offers: Mapping[Value, Layout | None],
    devices: int,
    by_use: Role | None,
) -> NodeSharding | None:
    """The sharding of a matmul with a weight, or of a lookup in one. `by_use` overrules the general rule."""
    sides = [side for side, value in enumerate(node.inputs[:2]) if value in roles]
    if len(sides) != 1 or not (is_matmul(node) or (is_lookup(node) and sides == [0])):
        return None
    rule = subscripts(node)
    weight = node.inputs[sides[0]]
    data = node.inputs[1 - sides[0]]
    role = roles[weight]
    labels = rule.operands[sides[0]]
    columns = [label for label in labels if label in rule.result and not is_lookup(node)]
    if record_of(node):  # a `tp_plan` may give each device whole experts, and we shard each expert
        role = Role.BY_USE
    elif by_use and role is Role.BY_USE:
        role = by_use
    if role is not Role.ROW and want and rule.result[want.axis] in columns:
        return sharding_rules.giving(node, want)
    offer = offers.get(data)
    if offer:
        offered = rule.operands[1 - sides[0]][offer.axis]
        if offered in rule.summed:  # whatever the `tp_plan` says
            return sharding_rules.along(node, offered, offer)
    if role is Role.REPLICATED or not (columns or rule.summed):
        return sharding_rules.replicated(node)
    label = columns[0] if (role is Role.COLUMN and columns) or not rule.summed else rule.summed[0]
    return sharding_rules.along(node, label, even(0, weight.shape[labels.index(label)], devices))


def _settle(value: Value, constraints: list[_Constraint], devices: int) -> Layout | None:
    """The layout that meets every constraint on `value`, if there is one."""
    pieces = [constraint for constraint in constraints if isinstance(constraint, _Piece)]
    if not pieces:
        agreed = constraints and all(constraint == constraints[0] for constraint in constraints)
        return constraints[0] if agreed and isinstance(constraints[0], Layout) else None
    axis = pieces[0].axis
    size = value.shape[axis]
    if len(pieces) < len(constraints) or any(piece.axis != axis for piece in pieces):
        return None
    wanted = np.concatenate([np.unique(piece.entries) for piece in pieces])
    rest = np.setdiff1d(np.arange(size), wanted)
    if len(wanted) + len(rest) > size:  # the pieces overlap
        return None
    parts = [*(piece.entries for piece in reversed(pieces)), rest[even(axis, len(rest), devices).index]]
    return Layout(axis, size, np.concatenate(parts, 1))
