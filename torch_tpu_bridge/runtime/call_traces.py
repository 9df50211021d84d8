"""One call of a compiled module: as it was traced, and as an executable runs it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..compiler.ir import Program
from ..compiler.signature import Signature
from ..progress import waiting
from ..tracing.attributes import Address
from ..tracing.call import TracedBackward, TracedCall
from ..tracing.named_weights import NamedWeights
from ..tracing.structure import Leaf, Skeleton, leaves
from .shape_buckets import Shape
from .shape_families import ShapeFamily

type CallTracer = Callable[[torch.nn.Module, NamedWeights, Skeleton, bool], TracedCall]


class PreparedCall(NamedTuple):
    """All that is needed to run one call. The fields from `after` on are as in a `TracedCall`.

    Attributes:
        numbers: Those that make the family's program this call's.
        arguments: The tensors that the program reads.
        padding: How many entries of a node's result are padding, on average.
    """

    family: ShapeFamily
    numbers: list[np.ndarray]
    arguments: list[Leaf]
    padding: float
    after: Skeleton
    made: list[Leaf]
    buffers: list[tuple[Address, torch.dtype]]
    buffer_shapes: list[Shape]
    self_contained: bool
    external_modules: list[torch.nn.Module]
    backward: TracedBackward | None = None

    @property
    def padded_arguments(self) -> list[Leaf]:
        return [leaf._replace(shape=shape) for leaf, shape in zip(self.arguments, self.family.shapes, strict=True)]


class CallTrace(NamedTuple):
    """A traced call, with the part of its program that is used, and the tensors that this part reads."""

    given: Skeleton
    call: TracedCall
    program: Program
    signature: Signature
    arguments: list[Leaf]

    @staticmethod
    def of(
        tracer: CallTracer, module: torch.nn.Module, weights: NamedWeights, alone: bool, given: Skeleton
    ) -> "CallTrace":
        with waiting("Tracing"):
            call = tracer(module, weights, given, alone)
        tensors = dict(zip(call.program.arguments, leaves(given), strict=True))
        program = call.program.used()
        return CallTrace(given, call, program, Signature.of(program), [tensors[value] for value in program.arguments])

    def run_by(self, family: ShapeFamily) -> PreparedCall:
        """The call, prepared to run on this family's executable."""
        call = self.call
        numbers = family.padded.numbers(self.signature)
        assert numbers is not None, "The family does not serve this trace"
        return PreparedCall(
            family=family,
            numbers=numbers,
            arguments=self.arguments,
            padding=family.padded.entries - self.signature.entries,
            after=call.after,
            made=call.made,
            buffers=call.buffers,
            buffer_shapes=[value.shape for value in self.program.outputs[len(call.made) :]],
            self_contained=not (call.sets_attributes or call.external_modules),
            external_modules=call.external_modules,
            backward=call.backward,
        )


type Tracer = Callable[[Skeleton], CallTrace]


def speculate(trace: Tracer, given: Skeleton) -> CallTrace | None:
    """The trace for arguments that no caller gave. The module need not accept them, so no failure counts."""
    try:
        return trace(given)
    except Exception:
        return None
