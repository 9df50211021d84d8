"""What lies between an expert's projections, as data that XLA and a kernel can both run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..arrays import LANES, ceil_div, round_up
from .widening import dot

# The elementwise primitives that a kernel can compute in float32, by name.
_IDENTITIES = "convert_element_type", "copy", "stop_gradient"
_ARITHMETIC = """
    abs add div eq erf exp exp2 ge gt integer_pow le log log1p lt max min mul ne neg pow rsqrt select_n sign
    sqrt square sub tanh
""".split()  # noqa: SIM905
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(_IDENTITIES, jnp.asarray),
    **{name: getattr(lax, name) for name in _ARITHMETIC},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or")},
    "erfc": lambda x: 1 - lax.erf(x),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),  # only recent releases of Mosaic have it as one operation
}
DTYPES = "bfloat16", "float32", "bool"


class Scalar(NamedTuple):
    """A constant operand of an `Elementwise`."""

    value: float


class Elementwise(NamedTuple):
    """An operation of an `Activation`. Operands go by the numbers of earlier results, and `params` follow them."""

    name: str
    operands: tuple[int | Scalar, ...]
    dtype: str
    params: tuple[int, ...] = ()


class Columns(NamedTuple):
    """An operation of an `Activation` that takes some columns of an earlier result."""

    operand: int
    taken: range
    dtype: str


@dataclass(frozen=True)
class Activation:
    """A function of rows. Its arguments are the first results, each operation adds one, and it returns the last."""

    operations: tuple[Elementwise | Columns, ...]

    def __str__(self) -> str:
        names = ("slice" if isinstance(each, Columns) else each.name for each in self.operations)
        return f"[{' '.join(name for name in names if name not in _IDENTITIES)}]"

    def __call__(self, *arguments: Array) -> Array:
        """The result, in float32."""
        return self._run(arguments, lambda x, taken, _: x[:, taken.start : taken.stop : taken.step])

    def in_kernel(self, *arguments: Array) -> Array:
        """The result, by operations that Mosaic has."""
        return self._run(arguments, _take_columns)

    def _run(self, arguments: Sequence[Array], take: Callable[[Array, range, str], Array]) -> Array:
        """Run the operations.

        Results are held in float32, in which every chip computes, and are rounded to their own types.
        """
        results = [x.astype(jnp.float32) for x in arguments]
        for operation in self.operations:
            if isinstance(operation, Columns):
                results.append(take(results[operation.operand], operation.taken, operation.dtype))
                continue
            shape = next(results[each].shape for each in operation.operands if isinstance(each, int))
            operands = [
                jnp.full(shape, x.value, jnp.float32) if isinstance(x, Scalar) else results[x]
                for x in operation.operands
            ]
            result = ELEMENTWISE[operation.name](*operands, *operation.params).astype(operation.dtype)
            results.append(result if operation.dtype == "bool" else result.astype(jnp.float32))
        return results[-1]


def _take_columns(x: Array, taken: range, dtype: str) -> Array:
    """Take columns within a kernel.

    Mosaic has no stride along lanes, so interleaved columns are picked by the MXU, which does so exactly.
    """
    if taken.step == 1:
        return x[:, taken.start : taken.stop]
    span = LANES * taken.step
    first, offset = divmod(taken.start, taken.step)
    padding = round_up(x.shape[1], span) - x.shape[1]
    if padding:
        x = jnp.concatenate([x, jnp.zeros((len(x), padding), x.dtype)], 1)
    x = x.astype(dtype)
    source, destination = (lax.broadcasted_iota(jnp.int32, (span, LANES), axis) for axis in (0, 1))
    picks = (source == destination * taken.step + offset).astype(jnp.float32).astype(dtype)
    parts = [dot(x[:, part * span : (part + 1) * span], picks) for part in range(ceil_div(first + len(taken), LANES))]
    return jnp.concatenate(parts, 1)[:, first : first + len(taken)]
