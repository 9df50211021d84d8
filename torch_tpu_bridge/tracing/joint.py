"""Traces one call of any module together with its backward pass."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

import torch
from jax import Array

from ..blame import delegates
from ..compiler.joint import JointProgram
from ..errors import UnsupportedError
from ..ops.autograd import new_cotangent, trace_backward, tracing_with_autograd
from ..ops.location import has_location, with_location
from ..ops.random import SEED, seeded
from ..ops.tensor import value_of
from .attributes import Address, within
from .call import shapes_of, traced_objects
from .hooks import recording_external_modules
from .named_weights import NamedWeights
from .snapshot import Snapshot
from .structure import Leaf, Skeleton, leaves


@dataclass
class CallEffects:
    """What a call leaves behind. Its results are `made` and then `state`.

    Attributes:
        after: As in `TracedCall`.
        made: As in `TracedCall`.
        state: The buffers that it wrote to, and the attributes that it set to tensors that require gradients.
        differentiable: The indices of the results that require gradients.
        reached: The indices of the inputs that get one.
        backward_error: What the backward pass raised. It is kept for a caller who asks for that pass.
    """

    after: Skeleton
    made: list[Leaf]
    state: list[tuple[Address, torch.dtype]]
    sets_attributes: bool
    differentiable: list[int]
    reached: list[int] = field(default_factory=list)
    backward_error: Exception | None = None


@dataclass
class JointCall:
    """A traced call with its backward pass. Its inputs are the weights, the arguments' tensors and a seed.

    `upstream_of` has, for a result that others were computed from, the indices of those.
    """

    program: JointProgram
    effects: CallEffects
    upstream_of: dict[int, frozenset[int]]
    external_modules: list[torch.nn.Module]


def trace_joint(
    module: torch.nn.Module, weights: NamedWeights, given: Skeleton, sources: Collection[int], alone: bool = False
) -> JointCall:
    """As `trace_call`, in the caller's grad mode and autocast. `sources` index the inputs that require gradients."""
    inputs = leaves(given)
    noted: list[CallEffects] = []  # the module may be traced several times, and the program is that of the first

    @delegates
    def call(arrays: Sequence[Array], before: Snapshot) -> list[Array]:
        *arrays, seed = arrays
        objects = traced_objects(inputs, arrays)
        stand_ins = [*weights.stand_ins.values(), *objects.known.values()]
        for index in sources:
            stand_ins[index].requires_grad_().grad = None
        for number, tensor in objects.known.items():
            if tensor.requires_grad:  # the module may write to it, which a leaf would not allow
                objects.known[number] = tensor.clone()
        originals = {number: _state_of(tensor) for number, tensor in objects.known.items()}
        args, kwargs = objects.build(given)
        with seeded(seed):
            result = (module.forward if alone else module)(*args, **kwargs)
            after = objects.describe(((args, kwargs), result))
            made = [x for x in leaves(after) if _has_changed(objects.known[x.number], originals.get(x.number))]
            state = _claim_state(before)
            results = [*(objects.known[leaf.number] for leaf in made), *state.values()]
            values = list(map(value_of, results))
            differentiable = [index for index, x in enumerate(results) if x.requires_grad and torch.is_grad_enabled()]
            types = [(address, tensor.dtype) for address, tensor in state.items()]
            noted.append(CallEffects(after, made, types, bool(before.changes()), differentiable))
            if differentiable and sources:
                wanted = {index: stand_ins[index] for index in sources}
                with _refusing_side_effects(module, before, state):
                    values += _backward([results[index] for index in differentiable], wanted, seed, noted[-1])
        torch.clear_autocast_cache()
        return values

    with recording_external_modules(module) as external_modules:
        program = weights.trace(call, [*shapes_of(inputs), SEED], tracing_with_autograd)
    effects = noted[0]
    outputs = iter(program.outputs)
    results = list(islice(outputs, len(effects.made) + len(effects.state)))
    cotangents = dict(zip(effects.differentiable, outputs, strict=False))
    totals = dict(zip(effects.differentiable, outputs, strict=False))
    joint = JointProgram(program, results, cotangents, dict(zip(effects.reached, outputs, strict=True)))
    upstream_of = {index: others for index, total in totals.items() if (others := joint.reached_from(total) - {index})}
    return JointCall(joint, effects, upstream_of, external_modules)


def _state_of(tensor: torch.Tensor) -> tuple[object, object]:
    return value_of(tensor), tensor.grad_fn


def _has_changed(tensor: torch.Tensor, original: tuple[object, object] | None) -> bool:
    return original is None or any(now is not then for now, then in zip(_state_of(tensor), original, strict=True))


def _is_state(owner: torch.nn.Module, name: str, value: object) -> bool:
    """An attribute such as an auxiliary loss is carried out of the call as a buffer is, since it may be trained on."""
    if not isinstance(value, torch.Tensor) or name in owner._parameters:
        return False
    return name in owner._buffers or value.requires_grad


def _claim_state(before: Snapshot) -> dict[Address, torch.Tensor]:
    state = before.claim(_is_state)
    for (owner, name), value in before.changes().items():
        if any(isinstance(x, torch.Tensor) and x.grad_fn for _, x in within(value)):
            raise UnsupportedError(
                f"The module keeps tensors that require gradients in {type(owner).__name__}.{name}, where they would "
                "be lost. Return them, or set an attribute for each"
            )
    return state


@contextmanager
def _refusing_side_effects(module: torch.nn.Module, before: Snapshot, state: Collection[Address]) -> Iterator[None]:
    """The backward pass may only set again the attributes that the forward pass did, as checkpointing makes it."""
    repeatable = {*before.changes(), *((owner, name) for owner, name in state if name not in owner._buffers)}
    after_forward = Snapshot(module)
    yield
    if changed := [f"{type(owner).__name__}.{name}" for owner, name in after_forward.changes().keys() - repeatable]:
        raise UnsupportedError(f"The backward pass changes {', '.join(sorted(changed))}, and such state would be lost")
    before.claim(_is_state)


def _backward(
    results: list[torch.Tensor],
    sources: dict[int, torch.Tensor],
    anchor: Array,
    effects: CallEffects,
) -> list[Array]:
    """The results' cotangents, their total gradients, and the gradients of the sources reached. Nothing, if it fails."""
    if any(x.grad is not None for x in sources.values()):
        raise UnsupportedError("The module calls backward itself. Use torch.autograd.grad there")
    cotangents = [new_cotangent(result, anchor) for result in results]
    arrays = list(map(value_of, cotangents))
    try:
        totals = trace_backward(results, cotangents)
    except UnsupportedError as error:
        effects.backward_error = error if has_location(error) else with_location(error)
        return []
    except RuntimeError as error:  # as for a saved tensor that was overwritten
        effects.backward_error = error
        return []
    gradients = {index: x.grad for index, x in sources.items() if x.grad is not None}
    effects.reached = list(gradients)
    return [*arrays, *map(value_of, (*totals, *gradients.values()))]
