"""Compiles a step's smaller buckets while the server takes requests.

The largest bucket holds any batch, so no request waits for a smaller one, or depends on it. Only XLA runs in other
threads: every program is traced before the server starts, and is first run by the engine's thread, between steps.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import jax

from ..compile_cache.jit import Call, ProgramMemory, compile_all, working_bytes
from ..runtime.step import Step
from ..runtime.warm_up import is_out_of_memory
from ..table import in_units
from .models.selection import logger

_PADDED = "Its batches are padded to a larger bucket until the server is started again."


class ServingPrograms:
    """The programs of a server whose cache has `pages`. Making this compiles all that it needs to take requests.

    Args:
        calls: Every program.
        others: The memory of those that features have compiled by themselves.
        in_background: Whether buckets that are not in the compile cache may come later, but for the largest.

    Attributes:
        compiled: How many of the programs that were waited for were not in the compile cache.
        compiling: The buckets that are left to the background, until `admit` has dealt with them.
    """

    def __init__(
        self, step: Step, pages: int, calls: list[Call], others: list[ProgramMemory], in_background: bool
    ) -> None:
        self.step = step
        self.pages = pages
        self._others = others
        # Decodes, which are most steps and lose the most to padding, get their buckets first.
        later = {bucket: step.call_for(bucket, pages) for bucket in step.limits.buckets[:-1] if in_background}
        keys = {call.key for call in later.values()}
        self.compiled = compile_all([call for call in calls if call.key not in keys], later.values())
        self.compiling = {bucket: (call, future) for bucket, call in later.items() if (future := call.future)}
        keys = {call.key for call, _ in self.compiling.values()}
        self.ready = [call for call in calls if call.key not in keys]
        step.unready = set(self.compiling)

    def working_bytes(self) -> int:
        """The working memory of all programs on each device. A bucket still compiling counts as the largest."""
        unknown = [self.step.call_for(self.step.limits.buckets[-1], self.pages).memory for _ in self.compiling]
        return working_bytes([*self._reported(), *unknown])

    def announce(self) -> None:
        """Log each bucket's outcome as it comes, even while the server is idle."""
        if self.compiling:
            logger.info("Buckets of %s tokens compile in the background. Larger ones stand in.", list(self.compiling))
        for bucket, (_, future) in self.compiling.items():
            future.add_done_callback(partial(_log_outcome, bucket))

    def admit(self, probe: Callable[[int | None], None], room: int | None) -> None:
        """Let batches use the buckets that have been compiled, once they pass the warm-up's checks of memory.

        Args:
            probe: Runs a step that changes nothing, in a bucket or else in one that is ready.
            room: The bytes that the KV cache has left for programs, unless the user has set its size.
        """
        for bucket in [bucket for bucket, (_, future) in self.compiling.items() if future.done()]:
            call, future = self.compiling.pop(bucket)
            if not future.exception() and self._fits(bucket, call, room) and _runs(bucket, probe):
                self.ready.append(call)
                self.step.unready.remove(bucket)

    def cancel(self) -> None:
        """Drop the compiles that have not begun. XLA cannot be interrupted, and those that have are not waited for."""
        for _, future in self.compiling.values():
            future.cancel()
        self.compiling = {}

    def _reported(self) -> list[ProgramMemory]:
        """The memory of each program that has been compiled."""
        return [*(call.memory for call in self.ready), *self._others]

    def _fits(self, bucket: int, call: Call, room: int | None) -> bool:
        """Whether the programs, with this bucket's, fit in `room` bytes. If not, it logs why."""
        needed = working_bytes([*self._reported(), call.memory])
        if room is None or needed <= room:
            return True
        message = "With the bucket of %d tokens, the programs need %s on each device, and the KV cache leaves %s. %s"
        logger.error(message, bucket, in_units(needed), in_units(room), _PADDED)
        return False


def _runs(bucket: int, probe: Callable[[int | None], None]) -> bool:
    """Whether a probe step in the bucket runs without running out of memory."""
    try:
        probe(bucket)
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX's fast dispatch raises the second
        if not is_out_of_memory(error):
            raise
        logger.exception("The bucket of %d tokens runs out of memory. Lower --gpu-memory-utilization.", bucket)
        probe(None)  # this raises if the failed step has consumed the KV cache
        logger.error(_PADDED)
        return False
    return True


def _log_outcome(bucket: int, future: Future[None]) -> None:
    if future.cancelled():
        return
    if error := future.exception():
        logger.error("The bucket of %d tokens has failed to compile. %s", bucket, _PADDED, exc_info=error)
    else:
        logger.info("The bucket of %d tokens is compiled.", bucket)
