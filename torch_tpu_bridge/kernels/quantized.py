"""A matrix held in few bits. It is widened within the product that reads it, and so never in HBM."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.pallas import tpu as pltpu
from jax.tree import static
from jaxtyping import Array, Float, Int8, Int32, Num

from .arrays import precision_for, saturate


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Stands for `(values - zeros) * scales` in `dtype`, and for its transpose if `transposed`.

    Equal runs of inputs share a scale, unless `groups` says which each one has. Inputs come before outputs, since a
    TPU cuts and joins that axis for free. With `int8_inputs`, each token is rounded too, and integers are multiplied.
    """

    values: Num[Array, "*stack in out"]
    scales: Float[Array, "*stack groups out"]
    zeros: Int8[Array, "*stack groups out"] | None
    groups: Int32[Array, "*stack in 1"] | None
    dtype: Any = static()  # noqa: RUF009
    transposed: bool = static()
    int8_inputs: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.values.shape
        return (*stack, columns, rows) if self.transposed else self.values.shape

    def __getitem__(self, index: Any) -> "Quantized":
        stack = self
        if not pltpu.is_tpu_device():  # a CPU would widen all of a stack ahead of the loop that reads it
            stack, index = jax.lax.optimization_barrier((stack, index))
        return jax.tree.map(lambda part: part[index], stack)

    def widened(self) -> Array:
        return self._matrix().swapaxes(-1, -2) if self.transposed else self._matrix()

    def multiply(self, x: Float[Array, "*tokens in"]) -> Float[Array, "*tokens out"]:
        if self.scales.shape[0] > 1 or self.zeros is not None:
            return jnp.tensordot(x, self._matrix(), 1, precision=precision_for(x.dtype))
        if self.int8_inputs:
            step = jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32), 1e-30) / 127
            product = jnp.tensordot(saturate(x / step, jnp.int8), self.values, 1, preferred_element_type=jnp.int32)
            return (product * step * self.scales[0]).astype(x.dtype)
        exact = self.values.astype(x.dtype)
        product = jnp.tensordot(x, exact, 1, precision=precision_for(x.dtype), preferred_element_type=jnp.float32)
        return (product * self.scales[0]).astype(x.dtype)

    def _matrix(self) -> Array:
        values, by_group = self.values, (self.scales, self.zeros)
        if (groups := self.groups) is None:
            values = values.reshape(*self.scales.shape[:-1], -1, values.shape[-1])
            scales, zeros = jax.tree.map(lambda part: part[..., None, :], by_group)
        else:
            scales, zeros = jax.tree.map(lambda part: jnp.take_along_axis(part, groups, -2, "clip"), by_group)
        centred = values.astype(jnp.float32) if zeros is None else values.astype(jnp.float32) - zeros
        return (centred * scales).astype(self.dtype).reshape(self.values.shape)


def widened(x: Any) -> Any:
    return x.widened() if isinstance(x, Quantized) else x
