"""Chooses the shapes that a compiled module's arguments are padded to, from those that it has been given."""

from collections.abc import Callable

from ..compiler.batch_sharding import batch_size
from ..compiler.capacities import bucket
from ..kernels.arrays import round_up

type Shape = tuple[int, ...]

LEAST_LENGTH = 128  # a TPU pads the last axis of attention's scores to that in any case
_LEAST_SIDE = 32  # for each of several axes that vary, as an image's do
_SMALL_BATCHES = 8, 32
_PROBE_STEP = 32  # it keeps a size's remainders, and is enough to show in a size that is divided


class ShapeHistory:
    """The range of sizes that each axis of each argument has had."""

    def __init__(self, shapes: list[Shape]) -> None:
        self._least = shapes
        self._most = shapes

    @property
    def has_varied(self) -> bool:
        return self._least != self._most

    def note(self, shapes: list[Shape]) -> None:
        self._least = [tuple(map(min, old, new)) for old, new in zip(self._least, shapes, strict=True)]
        self._most = [tuple(map(max, old, new)) for old, new in zip(self._most, shapes, strict=True)]

    def room(self) -> list[Shape]:
        """Shapes that hold all so far, and most that will follow. An axis that never varied has no room to spare."""
        return [_roomy(least, most) for least, most in zip(self._least, self._most, strict=True)]

    def other_lengths(self, shapes: list[Shape]) -> list[Shape]:
        """Shapes that differ from these in each axis that has varied, but for the first."""
        return [
            tuple(_moved(size) if axis and least[axis] != most[axis] else size for axis, size in enumerate(shape))
            for shape, least, most in zip(shapes, self._least, self._most, strict=True)
        ]


def other_batch(shapes: list[Shape]) -> list[Shape]:
    """The shapes with one more row. A size of one stays, since code that broadcasts traces differently there."""
    return _with_batch(shapes, lambda batch: batch + 1)


def divisible(shapes: list[Shape], replicas: int) -> list[Shape]:
    """The shapes with as many rows for each replica."""
    return _with_batch(shapes, lambda batch: round_up(batch, replicas))


def _with_batch(shapes: list[Shape], change: Callable[[int], int]) -> list[Shape]:
    batch = batch_size(shapes)
    if not batch or batch == 1:
        return shapes
    return [(change(batch), *shape[1:]) if shape[:1] == (batch,) else shape for shape in shapes]


def within(shapes: list[Shape], room: list[Shape]) -> list[Shape]:
    """The shapes, cut down to `room`."""
    return [tuple(map(min, shape, most)) for shape, most in zip(shapes, room, strict=True)]


def _roomy(least: Shape, most: Shape) -> Shape:
    varied = [axis for axis in range(len(most)) if least[axis] != most[axis]]
    floor = LEAST_LENGTH if len({*varied} - {0}) == 1 else _LEAST_SIDE
    shape = list(most)
    for axis in varied:
        sizes = (floor,) if axis else _SMALL_BATCHES
        shape[axis] = next((size for size in sizes if size >= most[axis]), bucket(most[axis]))
    return tuple(shape)


def _moved(size: int) -> int:
    if size <= 1:
        return size
    return size - _PROBE_STEP if size > _PROBE_STEP + 1 else size + _PROBE_STEP
