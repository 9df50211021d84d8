"""Recognizes the indexers of sparse attention in a fresh trace, and makes each a token mixer.

An indexer scores every pair of tokens, as `sum(weight[query, head] * relu(q[query, head] . k[key]))` over the heads.
The pattern is matched by what each axis stands for, so the order of a model's axes and operands does not matter.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import UnsupportedError
from .axes import subscripts
from .ir import Node, Program, Value
from .jaxprs import trace
from .primitives.paged_attention import attention_p
from .primitives.sparse_attention import indexer_p, sparse_attention_p, top_keys_p

# The axes of the indexer primitive's queries, keys and weights.
_AXES = ("query", "head", "size"), ("key", "kv_head", "size"), ("query", "head")


class _Term(NamedTuple):
    """A value, and what each of its axes stands for. Axes of size 1 are left out."""

    value: Value
    axes: tuple[str, ...]


def fuse_indexers(program: Program, max_model_len: int | None = None) -> Program:
    """Replace each choice among all pairs' scores by an indexer, which keeps its keys in the KV cache.

    Attention that may choose `max_model_len` keys or more is plain attention, and needs no indexer.
    """
    for node in program.nodes:
        if node.primitive is sparse_attention_p and max_model_len and max_model_len <= node.params["top_k"]:
            node.primitive = attention_p
            node.inputs = node.inputs[:-1]
            node.params = {name: param for name, param in node.params.items() if name != "top_k"}
    makers = {value: node for node in program.nodes for value in node.outputs}
    nodes = []
    for node in program.used().nodes:
        nodes += _as_indexer(node, _Matcher(makers, node).operands()) if node.primitive is top_keys_p else [node]
    program.nodes = nodes
    program.nodes = program.used().nodes
    return program


def _as_indexer(choice: Node, operands: Sequence[_Term]) -> list[Node]:
    """The nodes that lay `operands` out as the indexer primitive takes them, and that primitive in `choice`'s place."""

    def arranged(array: Array, axes: Sequence[str], wanted: Sequence[str]) -> Array:
        array = array.squeeze().transpose([axes.index(axis) for axis in wanted if axis in axes])
        return jnp.expand_dims(array, [at for at, axis in enumerate(wanted) if axis not in axes])

    def indexer(*arrays: Array) -> Array:
        return indexer_p.bind(*map(arranged, arrays, [term.axes for term in operands], _AXES), **choice.params)

    part = trace(indexer, *(jax.ShapeDtypeStruct(term.value.shape, term.value.dtype) for term in operands))
    given = dict(zip(part.inputs, (term.value for term in operands), strict=True))
    part.nodes[-1].outputs = choice.outputs
    return [
        replace(node, inputs=[given.get(x, x) for x in node.inputs], scope=choice.scope, traceback=choice.traceback)
        for node in part.nodes
    ]


class _Matcher:
    """Walks back from the scores that `choice` takes. `makers` has the node that makes each value."""

    def __init__(self, makers: Mapping[Value, Node], choice: Node) -> None:
        self._makers = makers
        self._choice = choice

    def operands(self) -> list[_Term]:
        """The indexer's queries, keys and weights."""
        weights, rectified = self._factors(_Term(self._choice.inputs[0], ("query", "key")), "head")
        rectified = self._unscaled(rectified)
        dots, floor = self._with_scalar(rectified, "max")
        if floor != 0:
            self._refuse()
        q, k = self._factors(self._unscaled(dots), "size")
        found = [self._source(q, widened=True), self._source(k, widened=True), weights]
        for term, axes in zip(found, _AXES, strict=True):
            if not {*term.axes} <= {*axes} or axes[0] not in term.axes:
                self._refuse()
        if ("head" in q.axes) != ("head" in weights.axes):
            self._refuse()
        return found

    def _factors(self, matmul: _Term, summed: str) -> list[_Term]:
        """The operands of a float32 matmul that sums over the axis `summed`. The one with the keys' axis is last."""
        value, axes = self._unscaled(matmul)
        node = self._makers.get(value)
        if not node or node.name != "dot_general" or value.dtype != np.float32:
            self._refuse()
        rule = subscripts(node)
        if len(rule.summed) != 1:
            self._refuse()
        names = dict(zip(_long(rule.result, value), axes, strict=True)) | {rule.summed[0]: summed}
        pairs = zip(node.inputs, rule.operands, strict=True)
        factors = [_Term(x, tuple(names[label] for label in _long(labels, x))) for x, labels in pairs]
        return sorted(factors, key=lambda term: "key" in term.axes)

    def _unscaled(self, term: _Term) -> _Term:
        """The term before any multiplication by a positive number, which does not change the order of the scores."""
        term = self._source(term)
        operand, factor = self._with_scalar(term, "mul")
        return self._unscaled(operand) if factor is not None and factor > 0 else term

    def _with_scalar(self, term: _Term, name: str) -> tuple[_Term, float | None]:
        """The operands of the primitive `name`, if that made `term` of an array and a constant number."""
        node = self._makers.get(term.value)
        if node and node.name == name:
            for array, scalar in node.inputs, node.inputs[::-1]:
                constant = self._source(_Term(scalar, ()), widened=True).value.constant if not scalar.shape else None
                if constant is not None:
                    return _Term(array, term.axes), float(constant)
        return term, None

    def _source(self, term: _Term, widened: bool = False) -> _Term:
        """The term before any rearrangement. If `widened`, also before a cast from 16 bits, which loses nothing."""
        value, axes = term
        node = self._makers.get(value)
        if not node or len(node.inputs) != 1:
            return term
        (operand,) = node.inputs
        same_sizes = _long(operand.shape, operand) == _long(value.shape, value)
        if node.name == "transpose":
            moved = dict(zip(_long(node.params["permutation"], value), axes, strict=True))
            return self._source(_Term(operand, tuple(moved[axis] for axis in sorted(moved))), widened)
        reshapes = node.name in ("squeeze", "broadcast_in_dim", "slice", "copy")
        reshapes |= node.name == "reshape" and node.params["dimensions"] is None
        widens = widened and operand.dtype in (jnp.bfloat16, jnp.float16) and value.dtype == np.float32
        casts = node.name == "convert_element_type" and (widens or operand.dtype == value.dtype)
        return self._source(_Term(operand, axes), widened) if same_sizes and (reshapes or casts) else term

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            "The indexer's scores are not a weighted sum of ReLUs of float32 query-key products "
            f"(top-k in {self._choice.place})"
        )


def _long(per_axis: Sequence[Any], value: Value) -> list[Any]:
    """The entries of the value's axes whose size is not 1."""
    return [entry for entry, size in zip(per_axis, value.shape, strict=True) if size != 1]
