"""The stages at which a feature takes part in running a batch. The server's protocol adds its own to these."""

from collections.abc import Mapping
from typing import Any

from .batch import Batch, Chunk


class Feature:
    """Something optional that a model is run with, such as images. Each stage does nothing unless it is overridden."""

    # Whether `outdated` must be asked of each chunk.
    recomputes = False

    def admit(self, slot: int, request: Any) -> None:
        """Take note of a request that has been given this state slot. `request` is the front door's own record."""

    def outdated(self, chunk: Chunk) -> range | None:
        """The tokens of the chunk's sequence whose KV entries must be computed again, together, before it runs."""
        return None

    def feed(self, batch: Batch) -> Mapping[str, Any]:
        """The token inputs that it supplies for this batch. Those that it leaves out are zero."""
        return {}
