"""Pipeline parallelism: each stage holds a range of each layer loop's iterations, with their weights and KV cache.

A batch goes through the stages as microbatches. In one tick, each stage runs a microbatch and sends it to the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from ..chips import CHIPS, chip_of
from ..kernels.arrays import TILE, ceil_div, round_up
from .mesh import STAGE, stages_of

type LoopCarry = tuple[list[Array], Any]  # the activations, and the stage's own state
type Round = Callable[[Array, Array, LoopCarry], LoopCarry]  # takes its index in the loop, and in its stage

# M microbatches keep S stages busy for M / (M + S - 1) of the ticks. These are values of M / (S - 1).
_THREE_QUARTERS_BUSY = 3
_EIGHT_NINTHS_BUSY = 8
_NOMINAL_RIDGE = 4  # for devices with no published figures, such as simulated ones


class Microbatches(NamedTuple):
    """A cut of a batch into `number` ranges of `size` tokens. The last may end past the batch."""

    number: int
    size: int


def share(rounds: int, stages: int) -> int:
    """How many of a loop's iterations a stage holds at most. The last stages may have fewer."""
    return ceil_div(rounds, stages)


def stages_in_use(rounds: int, stages: int) -> int:
    """How many stages hold any of a loop's iterations."""
    return ceil_div(rounds, share(rounds, stages))


def own_stages(mesh: Mesh) -> set[int]:
    """The stages in which this host has a device."""
    lines = mesh.devices.reshape(stages_of(mesh), -1)
    return {stage for stage, line in enumerate(lines) if not set(line).isdisjoint(mesh.local_devices)}


def choose_microbatches(tokens: int, mesh: Mesh, weight_share: float) -> Microbatches:
    """The cut of a bucket, for layers in which a token goes through `weight_share` of the weights.

    Each microbatch reads the weights again, so by the roofline, one of fewer tokens than the ridge takes as long as one
    of so many. The fastest cut that keeps the stages over three quarters busy is taken, unless it is slower than no
    cut. Then the fastest of all is.
    """
    others = stages_of(mesh) - 1
    device = mesh.devices.flat[0]
    is_tpu = device.platform == "tpu"
    chip = chip_of(device.device_kind) or (CHIPS["v6e"] if is_tpu else None)
    ridge = (chip.flops / chip.bytes_per_second if chip else _NOMINAL_RIDGE) / weight_share

    def duration(cut: Microbatches) -> float:
        return (cut.number + others) * max(cut.size, ridge)

    whole = Microbatches(1, tokens)
    numbers = range(2, _EIGHT_NINTHS_BUSY * others + 1)
    sizes = (round_up(ceil_div(tokens, number), TILE if is_tpu else 1) for number in numbers)
    cuts = [whole, *(Microbatches(ceil_div(tokens, size), size) for size in sizes)]
    busy = [cut for cut in cuts if cut.number > _THREE_QUARTERS_BUSY * others and duration(cut) <= duration(whole)]
    return min(busy or cuts, key=duration)


def in_stages(
    rounds: int,
    stages: int,
    number: int,
    live: Array | int,
    microbatch: Callable[[Array], tuple[list[Array], Round]],
    results: list[int],
    state: Any,
) -> LoopCarry:
    """Run a loop of `rounds` iterations across the stages, under `shard_map`.

    Args:
        number: How many microbatches there are.
        live: How many of them come before the padding. The rest take no tick, and give zeros.
        microbatch: From a microbatch's index, its first activations and the function that takes it through a round.
        results: The indices of the activations that are read after the loop.
        state: The stage's own, which is never sent.

    Returns:
        Those results on every stage, each with a first axis for the microbatches, and the state.
    """
    per_stage = share(rounds, stages)
    last = stages_in_use(rounds, stages) - 1
    stage = lax.axis_index(STAGE)
    first_round = stage * per_stage
    own_rounds = jnp.clip(rounds - first_round, 0, per_stage)

    def tick(time: Array, carry: tuple[list[Array], list[Array], Any]) -> tuple[list[Array], list[Array], Any]:
        received, finished, state = carry
        is_busy = (time >= stage) & (time - stage < live)
        index = jnp.clip(time - stage, 0, number - 1)
        fresh, one_round = microbatch(index)
        activations = [jnp.where(stage == 0, *pair) for pair in zip(fresh, received, strict=True)]

        def iteration(local_index: Array, carry: LoopCarry) -> LoopCarry:
            return one_round(first_round + local_index, local_index, carry)

        with jax.named_scope(f"microbatches_{number}"):  # `tools.costs` counts collectives by these scopes
            activations, state = lax.fori_loop(0, jnp.where(is_busy, own_rounds, 0), iteration, (activations, state))
        is_done = is_busy & (stage == last)
        finished = [
            lax.dynamic_update_index_in_dim(rows, jnp.where(is_done, activations[at], rows[index]), index, 0)
            for rows, at in zip(finished, results, strict=True)
        ]
        with jax.named_scope(f"next_stage_{number + last}"):
            sent = lax.ppermute(activations, STAGE, [(each, each + 1) for each in range(last)])
        return sent, finished, state

    nothing = [jnp.zeros_like(x) for x in microbatch(jnp.int32(0))[0]]
    finished = [jnp.zeros((number, *nothing[at].shape), nothing[at].dtype) for at in results]
    _, finished, state = lax.fori_loop(0, live + last, tick, (nothing, finished, state))
    with jax.named_scope("last_stage"):
        return [lax.psum(rows, STAGE).astype(rows.dtype) for rows in finished], state
