"""Traces one call of any module together with its backward pass."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from jax import Array

from ..blame import delegates
from ..compiler.joint import resolve_causes
from ..errors import UnsupportedError
from ..ops.autograd import new_cotangent, trace_backward, tracing_with_autograd
from ..ops.location import has_location, with_location
from ..ops.random import SEED, seeded
from ..ops.tensor import value_of
from .attributes import Address, within
from .call import Source, TracedBackward, TracedCall, shapes_of, traced_objects
from .hooks import recording_external_modules
from .named_weights import NamedWeights
from .snapshot import Snapshot
from .structure import Leaf, Skeleton, leaves

SEED_NAME = "<seed>"


def trace_joint(
    sources: Collection[Source], module: torch.nn.Module, weights: NamedWeights, given: Skeleton, alone: bool = False
) -> TracedCall:
    """As `trace_call`, but in the caller's grad mode and autocast, with `sources` requiring gradients.

    The program is a joint one, and has one more weight, which seeds its random operators. Among its `buffers` are the
    attributes that the call sets to tensors that require gradients.
    """
    inputs = leaves(given)
    # The module may be traced several times, and the program is that of the first.
    noted: list[tuple[Skeleton, list[Leaf], list[tuple[Address, torch.dtype]], bool, TracedBackward]] = []

    @delegates
    def call(arrays: Sequence[Array], before: Snapshot) -> list[Array]:
        seed, *arrays = arrays
        objects = traced_objects(inputs, arrays)
        stand_ins = {x: weights.stand_ins[x] if isinstance(x, str) else objects.known[x] for x in sources}
        for source, tensor in stand_ins.items():
            tensor.requires_grad_().grad = None
            if isinstance(source, int):  # the module may write to an argument, which a leaf would not allow
                objects.known[source] = tensor.clone()
        originals = {number: _identity(tensor) for number, tensor in objects.known.items()}
        args, kwargs = objects.build(given)
        with seeded(seed):
            result = (module.forward if alone else module)(*args, **kwargs)
            after = objects.describe(((args, kwargs), result))
            made = [x for x in leaves(after) if _is_new(objects.known[x.number], originals.get(x.number))]
            state = _claim_state(before)
            results = [*(objects.known[leaf.number] for leaf in made), *state.values()]
            values = list(map(value_of, results))
            sets_attributes = bool(before.changes())
            with _refusing_side_effects(module, before, state):
                backward, gradients = _backward(results, stand_ins, seed)
        torch.clear_autocast_cache()
        noted.append((after, made, [(address, x.dtype) for address, x in state.items()], sets_attributes, backward))
        return values + gradients

    with recording_external_modules(module) as external_modules:
        program = weights.trace(call, [SEED, *shapes_of(inputs)], tracing_with_autograd)
    seed = program.arguments[0]
    seed.name = SEED_NAME
    seed.is_weight = True
    after, made, state, sets_attributes, backward = noted[0]
    reach = resolve_causes(program)
    count = len(made) + len(state) + len(backward.reached)
    totals = zip(backward.differentiable, program.outputs[count:], strict=False)
    upstream_of = {index: others for index, total in totals if (others := reach[total] - {index})}
    program.outputs = program.outputs[:count]
    backward = replace(backward, upstream_of=upstream_of)
    return TracedCall(program, after, made, state, sets_attributes, external_modules, backward)


def _identity(tensor: torch.Tensor) -> tuple[object, object]:
    return value_of(tensor), tensor.grad_fn


def _is_new(tensor: torch.Tensor, original: tuple[object, object] | None) -> bool:
    """Whether the call made it, or wrote to it."""
    return original is None or any(now is not then for now, then in zip(_identity(tensor), original, strict=True))


def _is_state(owner: torch.nn.Module, name: str, value: object) -> bool:
    """Whether an attribute is carried out of the call.

    A buffer is, and so is a tensor such as an auxiliary loss, since it may be trained on.
    """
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
    """Raise if the backward pass sets an attribute, unless the forward pass did too, as with checkpointing."""
    repeatable = {*before.changes(), *((owner, name) for owner, name in state if name not in owner._buffers)}
    after_forward = Snapshot(module)
    yield
    if changed := [f"{type(owner).__name__}.{name}" for owner, name in after_forward.changes().keys() - repeatable]:
        raise UnsupportedError(f"The backward pass changes {', '.join(sorted(changed))}, and such state would be lost")
    before.claim(_is_state)


def _backward(
    results: list[torch.Tensor], sources: dict[Source, torch.Tensor], anchor: Array
) -> tuple[TracedBackward, list[Array]]:
    """Trace the backward pass.

    The arrays are the gradients of the sources that are reached, and then the total gradient of each result.
    """
    differentiable = {index: x for index, x in enumerate(results) if x.requires_grad and torch.is_grad_enabled()}
    if any(x.grad is not None for x in sources.values()):
        raise UnsupportedError("The module calls backward itself. Use torch.autograd.grad there")
    if not differentiable:
        return TracedBackward([], []), []
    cotangents = [new_cotangent(result, index, anchor) for index, result in differentiable.items()]
    try:
        totals = trace_backward(list(differentiable.values()), cotangents)
    except RuntimeError as error:  # a refusal, or what eager PyTorch would raise, as for a saved tensor overwritten
        if isinstance(error, UnsupportedError) and not has_location(error):
            error = with_location(error)
        return TracedBackward([*differentiable], [*sources], error=error.with_traceback(None)), []
    gradients = {source: x.grad for source, x in sources.items() if x.grad is not None}
    return TracedBackward([*differentiable], [*gradients]), list(map(value_of, (*gradients.values(), *totals)))
