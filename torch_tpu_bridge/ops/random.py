"""Random operators, as functions of a seed that the program is given at each call.

Each one folds a number into that seed, which it takes from PyTorch's generator while it is traced. So code that saves
and restores the generator, as gradient checkpointing does, draws the same values again.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import UnsupportedError
from .lowerings import LoweringTable, aten
from .meta import meta_result
from .tensor import TracedTensor, jax_dtype, value_of

DRAWS = "draws random numbers"
SEED = jax.ShapeDtypeStruct((2,), jnp.uint32)
RANDOM = LoweringTable()
_SEED_WHILE_TRACING = 0x5EED_7ACE


@dataclass
class _RandomState:
    """The seed of the call that is being traced, and the arrays that it has drawn from [0, 1)."""

    seed: Array
    uniform: list[Array] = field(default_factory=list)


_STATE = ContextVar[_RandomState | None]("random_state", default=None)


@contextmanager
def seeded(seed: Array) -> Iterator[None]:
    """Within this, random operators are traced. Elsewhere they are refused."""
    generator_state = torch.get_rng_state()
    others = _other_generators()
    token = _STATE.set(_RandomState(seed))
    torch.default_generator.manual_seed(_SEED_WHILE_TRACING)
    try:
        yield
    finally:
        _STATE.reset(token)
        torch.set_rng_state(generator_state)
    if _other_generators() != others:
        raise UnsupportedError("The module uses Python's or NumPy's random numbers, which a trace would keep for good")


def new_seed() -> np.ndarray:
    """A seed for one call, from PyTorch's generator."""
    return torch.randint(2**32, SEED.shape, device="cpu").numpy().astype(SEED.dtype)


def _other_generators() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _draw(op: OpOverload, sample: Callable[..., Array], *args: Any, **kwargs: Any) -> Any:
    """Lower a random operator.

    `sample` takes a key, the result's shape and dtype, and the operator's positional arguments.
    """
    state = _STATE.get()
    if state is None:
        return NotImplemented
    if kwargs.get("generator") is not None or torch.initial_seed() != _SEED_WHILE_TRACING:
        raise UnsupportedError(f"{op} takes its values from a generator or a seed of the module's own")
    like = meta_result(op, *args, **kwargs)
    if like.is_complex():
        return NotImplemented
    with _disable_current_modes():
        number = int(torch.randint(2**31, ()))
    key = jax.random.fold_in(jax.random.wrap_key_data(state.seed, impl="threefry2x32"), number)
    dtype = jax_dtype(like.dtype)
    array = sample(key, tuple(like.shape), dtype, *(value_of(x) if torch.is_tensor(x) else x for x in args))
    array = array.astype(dtype)
    if sample is _unit_uniform:
        state.uniform.append(array)
    return TracedTensor.wrap(array, like)


def _samples(sample: Callable[..., Array], *ops: OpOverload) -> None:
    for op in ops:
        RANDOM(op)(partial(_draw, op, sample))


def _unit_uniform(key: Array, shape: tuple[int, ...], dtype: Any, _: Any) -> Array:
    return jax.random.uniform(key, shape, dtype)


def _uniform(key: Array, shape: tuple[int, ...], dtype: Any, _: Any, low: float = 0, high: float = 1) -> Array:
    return jax.random.uniform(key, shape, dtype, low, high)


def _normal(key: Array, shape: tuple[int, ...], dtype: Any, mean: Any = 0, std: Any = 1, *_: Any) -> Array:
    return mean + std * jax.random.normal(key, shape, jnp.promote_types(dtype, jnp.float32))


def _bernoulli(key: Array, shape: tuple[int, ...], dtype: Any, x: Array, p: Any = None) -> Array:
    return jax.random.uniform(key, shape, jnp.float32) < jnp.asarray(x if p is None else p, jnp.float32)


def _integers(key: Array, shape: tuple[int, ...], dtype: Any, *args: Any) -> Array:
    bounds = [x for x in args if isinstance(x, int)]
    if max(map(abs, bounds)) >= 2**31:
        raise UnsupportedError("Random integers must fit in 32 bits")
    low, high = (0, *bounds)[-2:]
    return jax.random.randint(key, shape, low, high, jnp.int32)


def _exponential(key: Array, shape: tuple[int, ...], dtype: Any, _: Any, rate: float = 1) -> Array:
    """Exponential variates. They are never zero, since Gumbel noise is their logarithm."""
    return -jnp.log1p(-jax.random.uniform(key, shape, jnp.float32, 2**-24)) / rate


_samples(_unit_uniform, aten.rand.default, aten.rand.generator, aten.rand_like.default)
_samples(_uniform, aten.uniform.default)
_samples(
    _normal, aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, aten.normal.float_float
)
_samples(
    lambda key, shape, dtype, _, *moments: _normal(key, shape, dtype, *moments),
    *(aten.normal_functional.default, aten.randn.default, aten.randn.generator, aten.randn_like.default),
)
_samples(_bernoulli, aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
_samples(_integers, aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype)
_samples(_exponential, aten.exponential.default)
_samples(lambda key, shape, dtype, count: jax.random.permutation(key, count), aten.randperm.default)


@RANDOM(aten.lt.Scalar)
def _never_below_zero(x: Tensor, bound: float) -> Any:
    """LayerDrop branches on `torch.rand([]) < p` even if `p` is 0."""
    state = _STATE.get()
    if state is None or bound > 0 or not any(value_of(x) is array for array in state.uniform):
        return NotImplemented
    return torch.zeros(x.shape, dtype=torch.bool)
