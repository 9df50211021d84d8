"""Makes room for LoRA adapters in a sharded program."""

from dataclasses import replace

import jax.numpy as jnp

from ...parallel.layout import Layout
from ..axes import is_lookup
from ..ir import Node, NodeSharding, Program, Value
from ..primitives.lora_expand import lora_expand_p
from .options import LoRASlots, PassOptions

ADAPTERS = "adapters"  # the token input that has each token's adapter slot, counted from 1


def lora_names(weight: str, lookup: bool) -> tuple[str, str]:
    """The names of a weight's A and B. A tied weight has one pair as the embeddings and another as the head."""
    use = "embedding" if lookup else "linear"
    return f"{weight}:lora_{use}_A", f"{weight}:lora_{use}_B"


def add_lora(program: Program, options: PassOptions) -> Program:
    """After each matmul with a target weight, and each lookup in one, add what the token's own adapter gives.

    The program gains the input `ADAPTERS`, and the weights A and B for each target. They are sharded as the target
    is, so an adapter's share joins the target's own all-reduce and adds no collective.
    """
    if not options.lora:
        return program
    adapters = Value((program.tokens,), jnp.dtype("int32"), name=ADAPTERS, token_axis=0)
    targets = {value: name for name, value in program.weights.items() if name in options.lora_targets}
    added: dict[str, Value] = {}
    nodes = []
    for node in program.nodes:
        side = _matrix_operand(node, program.tokens)
        if node.name == "convert_element_type" and node.inputs[0] in targets:
            targets[node.outputs[0]] = targets[node.inputs[0]]
        if side is not None and node.inputs[side] in targets:
            matrices = _a_and_b(node, side, targets[node.inputs[side]], options.lora)
            a, b = (added.setdefault(value.name, value) for value in matrices)
            nodes += _adapted(node, side, a, b, adapters, options.lora.rank)
        else:
            nodes.append(node)
    program.inputs += [*added.values(), adapters]
    program.nodes = nodes
    return program


def _matrix_operand(node: Node, tokens: int) -> int | None:
    """Which operand is a matrix that each token goes through."""
    out = node.outputs[0]
    if out.token_axis is None or out.shape[out.token_axis] != tokens or not jnp.issubdtype(out.dtype, jnp.floating):
        return None
    if is_lookup(node) and len(node.inputs[0].shape) == 2:
        return 0
    if node.name == "dot_general" and len(node.inputs[1].shape) == 2:
        (_, contracted), (_, batched) = node.params["dimension_numbers"]
        return 1 if len(contracted) == 1 and not batched else None
    return None


def _output_axis(node: Node) -> int:
    """The matrix's axis of output features."""
    return 1 if is_lookup(node) else 1 - node.params["dimension_numbers"][0][1][0]


def _layouts(node: Node, side: int) -> tuple[Layout | None, Layout | None]:
    """The layouts of A and B: B is partitioned with the matrix's outputs, and A with its inputs."""
    layout = node.sharding.operands[side] if node.sharding else None
    return (None, layout.on(1)) if layout and layout.axis == _output_axis(node) else (layout, None)


def _a_and_b(node: Node, side: int, name: str, lora: LoRASlots) -> tuple[Value, Value]:
    """The weights A and B. A is the matrix with all the slots' ranks for its outputs, and B is `[ranks, outputs]`."""
    matrix = node.inputs[side]
    axis = _output_axis(node)
    ranks = lora.slots * lora.rank
    a_shape = (ranks, matrix.shape[1]) if axis == 0 else (matrix.shape[0], ranks)
    a_name, b_name = lora_names(name, is_lookup(node))
    a_layout, b_layout = _layouts(node, side)
    return (
        Value(a_shape, matrix.dtype, name=a_name, is_weight=True, layout=a_layout),
        Value((ranks, matrix.shape[axis]), matrix.dtype, name=b_name, is_weight=True, layout=b_layout),
    )


def _adapted(node: Node, side: int, a: Value, b: Value, adapters: Value, rank: int) -> list[Node]:
    """The node, the same with A for its matrix, and their sum through B, which takes over any all-reduce."""
    (result,) = node.outputs
    sharding = node.sharding or NodeSharding((None, None))
    a_layout, b_layout = _layouts(node, side)
    ranks = b.shape[0]

    base = replace(node, outputs=[replace(result)], sharding=replace(sharding, all_reduce=False))

    shrunk = replace(result, shape=(*result.shape[:-1], ranks), layout=None if b_layout else result.layout)
    inputs = list(node.inputs)
    inputs[side] = a
    layouts = list(sharding.operands)
    layouts[side] = a_layout
    shrink = replace(
        node,
        params=node.params | {"slice_sizes": (1, ranks)} if is_lookup(node) else node.params,
        inputs=inputs,
        outputs=[shrunk],
        sharding=NodeSharding(tuple(layouts), shrunk.layout, sharding.partial),
    )

    expand = replace(
        node,
        primitive=lora_expand_p,
        params={"rank": rank},
        inputs=[base.outputs[0], shrunk, b, adapters],
        sharding=replace(sharding, operands=(result.layout, shrunk.layout, b_layout, None), partial=False),
    )
    return [base, shrink, expand]
