"""A stream of weights whose reader can say which of them it has no use for."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass

from .conversion import Named


@dataclass(frozen=True)
class WeightStream:
    """Named tensors that are read only as they are iterated over.

    `read` takes the names whose values are unwanted. Those still come in their turn, and may be on the meta device.
    """

    read: Callable[[Set[str]], Iterator[Named]]

    def __iter__(self) -> Iterator[Named]:
        return self.read(frozenset())


def without_values(weights: Iterable[Named], unwanted: Set[str]) -> Iterator[Named]:
    """Iterate over `weights`, and leave the `unwanted` ones unread if their source allows it."""
    return weights.read(unwanted) if isinstance(weights, WeightStream) else iter(weights)
