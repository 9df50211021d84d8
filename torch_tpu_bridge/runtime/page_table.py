"""The page table on the devices. A step is sent only the entries that have changed."""

import numpy as np
from jaxtyping import Array, Int32

from .batch import Batch, BatchLimits

type Table = Int32[Array, "slots columns"]


class DevicePageTable:
    """The devices' page table, with a row for each state slot, and the host's record of what it holds."""

    def __init__(self, limits: BatchLimits) -> None:
        self.entries = np.zeros((limits.max_num_seqs, sum(limits.table_widths)), np.int32)
        self._on_device: Table | None = None

    def take(self, batch: Batch) -> Table | np.ndarray:
        """Fill in the batch's `table_changes`, and return the table that they apply to.

        That is the host's, whole, if the changes are too many or the last step did not `keep` its result.
        """
        table = self._on_device
        self._on_device = None
        wanted = np.asarray(batch.sequences.page_table)
        slots = np.asarray(batch.state_slots)[: len(wanted)]
        assert len({*slots.tolist()}) == len(slots), "Two sequences have the same state slot."
        changes = np.asarray(batch.table_changes)
        changes[0] = self.entries.size
        entries = self.entries[:, : wanted.shape[1]]
        changed = (entries[slots] != wanted).ravel().nonzero()[0]
        if table is None or len(changed) > changes.shape[1]:
            entries[slots] = wanted
            return self.entries.copy()  # a transfer may read its source later
        if len(changed):
            rows, columns = np.divmod(changed, wanted.shape[1])
            pages = wanted[rows, columns]
            entries[slots[rows], columns] = pages
            changes[:, : len(pages)] = slots[rows] * self.entries.shape[1] + columns, pages
        return table

    def keep(self, table: Table) -> None:
        """Keep the table that a step has returned, for the next step."""
        self._on_device = table


def with_changes(table: Table, changes: Int32[Array, "2 changes"]) -> Table:
    """The table with new pages at the given flat indices. An index past its end is padding."""
    indices, pages = changes
    return table.at[divmod(indices, table.shape[1])].set(pages, mode="drop")
