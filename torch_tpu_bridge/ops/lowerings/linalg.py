"""Lowerings of linear algebra whose results are unique.

A singular matrix, an error in PyTorch, gives NaN or infinity.
"""

import jax.numpy as jnp
from jax import Array, lax

from .table import aten, lowers


def _failed(result: Array, rank: int) -> Array:
    """PyTorch's `info`, except that it does not say which pivot was at fault."""
    return ~jnp.isfinite(result).all(range(rank - 2, result.ndim))


def _lu_factors(a: Array) -> tuple[Array, Array]:
    """The packed LU factorization and its pivots, which PyTorch counts from 1."""
    lu, pivots, _ = lax.linalg.lu(a)
    return lu, pivots + 1


lowers(aten._linalg_det)(lambda a: (jnp.linalg.det(a), *_lu_factors(a)))
lowers(aten._linalg_slogdet)(lambda a: (*jnp.linalg.slogdet(a), *_lu_factors(a)))


@lowers(aten.linalg_inv_ex)
def _inverse(a: Array, check_errors: bool = False) -> tuple[Array, Array]:
    inverse = jnp.linalg.inv(a)
    return inverse, _failed(inverse, a.ndim)


@lowers(aten.linalg_cholesky_ex)
def _cholesky(a: Array, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(a.mT.conj() if upper else a, symmetrize_input=False)
    factor = lower.mT.conj() if upper else lower
    return factor, _failed(lower, a.ndim)


@lowers(aten._linalg_solve_ex)
def _solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    lu, pivots = _lu_factors(a)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = jnp.linalg.solve(a, b[..., None])[..., 0]
    else:
        x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    singular = (jnp.diagonal(lu, 0, -2, -1) == 0).any(-1)
    return x, lu, pivots, singular


@lowers(aten.linalg_solve_triangular)
def _solve_triangular(a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@lowers(aten._linalg_svd)
def _singular_values(
    a: Array, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> tuple[Array, Array, Array]:
    if compute_uv:
        raise NotImplementedError("the signs of singular vectors would not be PyTorch's")
    return jnp.zeros(0), jnp.linalg.svdvals(a), jnp.zeros(0)
