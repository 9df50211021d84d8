"""Keeps what tracing a model found, so that a later start need not trace it."""

from collections.abc import Callable
from typing import Any

from ..compile_cache.jit import XlaCompiler
from ..compile_cache.store import DiskCache
from ..errors import InputError, UnsupportedError
from ..progress import waiting
from ..tracing.fingerprint import fingerprint
from ..tracing.named_weights import NamedWeights


class TraceCache:
    """One model's part of the compile cache, keyed by its module's fingerprint and by `settings`.

    It is `enabled` if the fingerprint covers all that a trace could depend on. Otherwise only another trace can tell
    whether a finding still holds, and none is kept. `compiler` makes the programs that depend on the model.
    """

    def __init__(self, compiler: XlaCompiler, weights: NamedWeights, settings: Any, enabled: bool = True) -> None:
        found = fingerprint(weights)
        self.enabled = enabled and found.complete
        self.compiler = compiler.within(found.digest, settings)
        self._name = type(weights.module).__name__

    def entry(self, *name: Any) -> DiskCache:
        return self.compiler.store.within(*name) if self.enabled else DiskCache()

    def recall[T](self, summarize: Callable[[], T]) -> T:
        """What `summarize` finds by tracing, or found for the same model before. A refusal is kept too."""

        def summary_or_refusal() -> T | UnsupportedError:
            try:
                with waiting("Tracing"):
                    return summarize()
            except UnsupportedError as error:
                return error

        found = self.entry("summary").remember(summary_or_refusal)
        if isinstance(found, UnsupportedError):
            raise found
        return found

    def confirm(self, same: bool) -> None:
        """Raise unless a new trace is the `same` as the one recalled: the fingerprint has then missed something."""
        if not same:
            self.entry("summary").write(None)
            raise InputError(
                f"{self._name} has changed since it entered the compile cache. Load it again to rebuild that."
            )
