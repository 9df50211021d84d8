"""The recurrent primitives: the short convolution, the gated delta rule, and the Mamba-2 and Mamba-1 scans."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from ...kernels.recurrent import pallas_kernel, xla_reference
from ...kernels.recurrent.convolution import causal_convolution
from ...kernels.recurrent.mamba1 import mamba1_scan
from ...kernels.recurrent.segments import Segments, delta_state_shape, mamba2_state_shape
from ...parallel.layout import Layout, by_heads, even
from ..ir import Node, NodeSharding, Subscripts
from .record import Context, RecurrentMixer, StateSpec

_KERNELS = {"pallas": pallas_kernel, "xla": xla_reference}
_FLOAT32 = np.dtype(np.float32)


class _Mixer(RecurrentMixer):
    """A mixer whose kernel takes its operands, a state array, a layer and `Segments`, and returns the new array too."""

    @abstractmethod
    def kernel(self, name: str) -> Callable[..., tuple[Array, Array]]:
        """Its implementation for "pallas" or "xla"."""

    def subscripts(self, node: Node) -> Subscripts:
        def labels(shape: tuple[int, ...], by_token: bool) -> list[str | None]:
            return ["token" if by_token and not axis else None for axis in range(len(shape))]

        operands = [labels(value.shape, value.token_axis is not None) for value in node.inputs]
        return Subscripts(operands, labels(node.outputs[0].shape, True))

    def run(self, node: Node, operands: Sequence[Any], context: Context) -> Array:
        """Run each sequence's own tokens, and then its draft tokens one by one, so that each leaves a state."""
        *operands, layer = operands
        index = node.params["cache_array"]
        layer = layer % len(context.cache[index])  # a pipeline stage has only its own layers
        table = context.state_table
        starts = context.batch[self].query_starts
        drafts = (table[:, 2:] >= 0).sum(1)
        ends = starts[1:] - drafts

        def run_segments(turn: Array | int, state: Array) -> tuple[Array, Array]:
            segments = Segments(
                starts=jnp.where(turn == 0, starts[:-1], ends + jnp.minimum(turn - 1, drafts)),
                lengths=jnp.where(turn == 0, ends - starts[:-1], turn <= drafts),
                sources=table[:, turn],
                destinations=table[:, turn + 1],
            )
            return self.kernel(context.kernel)(*operands, state, layer, segments)

        def add_turn(turn: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            out, state = run_segments(turn, so_far[1])
            return so_far[0] + out, state

        if table.shape[1] == 2:
            out, context.cache[index] = run_segments(0, context.cache[index])
        else:
            like = self.result(*(ShapedArray(x.shape, x.dtype) for x in operands))
            zeros = jnp.zeros(like.shape, like.dtype)
            out, context.cache[index] = lax.fori_loop(0, 1 + drafts.max(), add_turn, (zeros, context.cache[index]))
        return out


class _Convolution(_Mixer):
    """The short causal convolution.

    Its operands are the inputs and the taps. It takes whatever partition of its channels its readers want.
    """

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return operands[0].update(dtype=_FLOAT32)

    def subscripts(self, node: Node) -> Subscripts:
        return Subscripts([("token", "channel"), (None, "channel")], ("token", "channel"))

    def state(self, node: Node) -> StateSpec:
        x, weight = node.inputs[:2]
        return StateSpec((weight.shape[0] - 1, x.shape[1]), x.dtype, _partition(node, 1))

    def kernel(self, name: str) -> Callable[..., tuple[Array, Array]]:
        return causal_convolution


class _GatedDeltaRule(_Mixer):
    """The gated delta rule. Its operands are the queries, keys, values, log decays and betas."""

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return operands[2]

    def sharding(self, node: Node, devices: int) -> NodeSharding:
        heads, key_heads = by_heads(1, node.inputs[2].shape[1], node.inputs[1].shape[1], devices)
        return NodeSharding((key_heads, key_heads, heads, heads, heads), heads)

    def state(self, node: Node) -> StateSpec:
        _, k, v = node.inputs[:3]
        return StateSpec(delta_state_shape(v.shape[1], k.shape[2], v.shape[2]), _FLOAT32, _partition(node, 0))

    def kernel(self, name: str) -> Callable[..., tuple[Array, Array]]:
        return _KERNELS[name].gated_delta_rule


class _Mamba2Scan(_Mixer):
    """The Mamba-2 scan. Its operands are the inputs, the time steps, A, B and C."""

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return operands[0].update(dtype=_FLOAT32)

    def sharding(self, node: Node, devices: int) -> NodeSharding:
        heads, groups = by_heads(1, node.inputs[0].shape[1], node.inputs[3].shape[1], devices)
        return NodeSharding((heads, heads, heads.on(0), groups, groups), heads)

    def state(self, node: Node) -> StateSpec:
        _, heads, head_size = node.inputs[0].shape
        return StateSpec(mamba2_state_shape(heads, head_size, node.inputs[3].shape[2]), _FLOAT32, _partition(node, 0))

    def kernel(self, name: str) -> Callable[..., tuple[Array, Array]]:
        return _KERNELS[name].mamba2_scan


class _Mamba1Scan(_Mixer):
    """The Mamba-1 scan. Its operands are as for `_Mamba2Scan`, with a time step and a row of A for each channel."""

    def result(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        return operands[0].update(dtype=_FLOAT32)

    def sharding(self, node: Node, devices: int) -> NodeSharding:
        channels = even(1, node.inputs[0].shape[1], devices)
        return NodeSharding((channels, channels, channels.on(0), None, None), channels)

    def state(self, node: Node) -> StateSpec:
        return StateSpec(node.inputs[2].shape[::-1], _FLOAT32, _partition(node, 1))

    def kernel(self, name: str) -> Callable[..., tuple[Array, Array]]:
        return mamba1_scan


def _partition(node: Node, axis: int) -> Layout | None:
    """The layout of the result's heads or channels, on `axis` of a state."""
    layout = node.sharding and node.sharding.result
    return layout.on(axis) if layout else None


# Each takes its kernel's operands up to the state. The runtime supplies the rest.
convolution_p = _Convolution("causal_convolution")
gated_delta_rule_p = _GatedDeltaRule("gated_delta_rule")
mamba2_scan_p = _Mamba2Scan("mamba2_scan")
mamba1_scan_p = _Mamba1Scan("mamba1_scan")
