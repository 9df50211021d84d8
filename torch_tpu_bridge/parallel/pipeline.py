"""Pipeline parallelism: each stage holds a run of each loop's rounds, with their weights and their cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .mesh import STAGE

type LoopCarry = tuple[list[Array], Any]


def share(rounds: int, stages: int) -> int:
    """How many rounds a stage has room for. The last stages may have fewer."""
    return -(-rounds // stages)


def in_stages(
    rounds: int, stages: int, one_round: Callable[[Array, Array, LoopCarry], LoopCarry], carry: LoopCarry
) -> LoopCarry:
    """Under `shard_map`. `one_round` takes its number in the loop and in its stage.

    The stages take turns, and each hands its values to all. The second part of `carry` is its own, and stays.
    """
    if stages == 1:
        return lax.fori_loop(0, rounds, lambda index, carry: one_round(index, index, carry), carry)
    each, stage = share(rounds, stages), lax.axis_index(STAGE)

    def turn(whose: Array, carry: LoopCarry) -> LoopCarry:
        count = jnp.where(whose == stage, jnp.clip(rounds - stage * each, 0, each), 0)
        values, state = lax.fori_loop(0, count, lambda at, carry: one_round(stage * each + at, at, carry), carry)
        with jax.named_scope("handover"):
            return [lax.psum(jnp.where(whose == stage, x, 0), STAGE).astype(x.dtype) for x in values], state

    return lax.fori_loop(0, stages, turn, carry)
