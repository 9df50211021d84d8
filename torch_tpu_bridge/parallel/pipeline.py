"""Pipeline parallelism: each stage holds a range of each layer loop's iterations, with their weights and KV cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..kernels.arrays import ceil_div
from .mesh import STAGE

type LoopCarry = tuple[list[Array], Any]


def share(rounds: int, stages: int) -> int:
    """How many of a loop's iterations a stage holds at most. The last stages may have fewer."""
    return ceil_div(rounds, stages)


def in_stages(
    rounds: int, stages: int, one_round: Callable[[Array, Array, LoopCarry], LoopCarry], carry: LoopCarry
) -> LoopCarry:
    """Run a loop of `rounds` iterations across the pipeline stages, under `shard_map`.

    `one_round` takes the iteration's index in the loop and in its stage. The stages take turns, and each broadcasts its
    activations, the first part of `carry`, to all. The second part is the stage's own state, and is not sent.
    """
    if stages == 1:
        return lax.fori_loop(0, rounds, lambda index, carry: one_round(index, index, carry), carry)
    per_stage = share(rounds, stages)
    stage = lax.axis_index(STAGE)

    def iteration(local_index: Array, carry: LoopCarry) -> LoopCarry:
        return one_round(stage * per_stage + local_index, local_index, carry)

    def run_stage(active: Array, carry: LoopCarry) -> LoopCarry:
        count = jnp.where(active == stage, jnp.clip(rounds - stage * per_stage, 0, per_stage), 0)
        activations, state = lax.fori_loop(0, count, iteration, carry)
        with jax.named_scope("next_stage"):  # `tools.costs` finds these collectives by this name
            activations = [lax.psum(jnp.where(active == stage, x, 0), STAGE).astype(x.dtype) for x in activations]
        return activations, state

    return lax.fori_loop(0, stages, run_stage, carry)
