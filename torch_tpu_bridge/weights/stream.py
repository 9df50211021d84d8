"""A stream of weights whose reader can say which of them it has no use for."""

from collections.abc import Callable, Iterable, Iterator, Set

from .conversion import Named


class WeightStream(Iterator[Named]):
    """Named tensors that are read only as they are iterated over.

    `read` makes their generator from the names whose values are `unwanted`, which are known by its first step. Those
    weights still come in their turn, and may be on the meta device.
    """

    def __init__(self, read: Callable[[Set[str]], Iterator[Named]]) -> None:
        self.unwanted: set[str] = set()
        self._weights = read(self.unwanted)

    def __next__(self) -> Named:
        return next(self._weights)


def without_values(weights: Iterable[Named], unwanted: Set[str]) -> Iterable[Named]:
    """`weights`, of which the `unwanted` ones stay unread if their source allows it."""
    if isinstance(weights, WeightStream):
        weights.unwanted.update(unwanted)
    return weights
