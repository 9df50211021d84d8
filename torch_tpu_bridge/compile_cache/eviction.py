"""Bounds the size of the compile cache's folder, and clears the temporary files that killed processes leave in it.

There is no lock and no index. An entry's last use is its file's modification time, and removing a file that another
process is reading does that process no harm.
"""

import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax

from ..errors import InputError
from ..table import in_units

NAME = "torch-tpu-bridge"
SUFFIX = ".ttb"
DEFAULT_MAX_BYTES = 20 * 2**30
_SETTING = "JAX_COMPILATION_CACHE_MAX_SIZE"
_ABANDONED_SECONDS = 3600  # an entry is written in one go. This also allows for a file server's clock.


class CacheWarning(UserWarning):
    """An entry could not be written, kept or loaded. That costs time, and nothing else."""


def max_bytes() -> float:
    """The cache's size limit, from JAX's setting. -1 is none, but is JAX's default, so only the environment can ask."""
    limit = jax.config.values["jax_compilation_cache_max_size"]
    if limit < -1:
        raise InputError(f"{_SETTING} is {limit}, but it must be a number of bytes, or -1 for no limit.")
    if limit == -1:
        return float("inf") if os.environ.get(_SETTING, "").strip() == "-1" else DEFAULT_MAX_BYTES
    return limit


class Evictor:
    """Holds the entries in `folder` to `limit` bytes, for one run. What that run has read or written is spared."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder = folder
        self._limit = limit
        self._used: set[str] = set()
        self._evicted: set[str] = set()
        # Earlier releases gave their files no suffix. Anywhere but in our own folder, such a name may be a user's.
        suffix = f"({re.escape(SUFFIX)})" + "?" * (folder.name == NAME)
        self._entry_name = re.compile("[0-9a-f]{64}" + suffix)
        self._temporary_name = re.compile(r"\.[0-9a-f]{32}" + suffix)

    def mark_used(self, entry: Path) -> None:
        self._used.add(entry.name)
        with suppress(OSError):  # the folder may be read-only
            os.utime(entry)

    def note_miss(self, entry: Path) -> None:
        """Warn if the entry was there until this run evicted it."""
        if entry.name in self._evicted:
            self._warn("so this run has evicted an entry that it turns out to need")

    def evict(self) -> None:
        """Remove entries until the rest are within the limit, the least recently used first."""
        entries = sorted(self._files(self._entry_name), key=lambda file: file[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in entries) - self._limit
        spared = 0
        for name, status in entries:
            if name in self._used:
                spared += status.st_size
            elif excess > 0 and self._remove(name):
                self._evicted.add(name)
                excess -= status.st_size
        if spared > self._limit:
            self._warn("which is less than this run's own entries. They stay until another run writes there")

    def clear_temporary_files(self) -> None:
        for name, status in self._files(self._temporary_name):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                self._remove(name)

    def _files(self, name: re.Pattern[str]) -> Iterator[tuple[str, os.stat_result]]:
        """The regular files that have such a name."""
        with suppress(OSError), os.scandir(self._folder) as files:
            for file in files:
                with suppress(OSError):  # another process has removed it
                    if name.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        yield file.name, file.stat()

    def _remove(self, name: str) -> bool:
        """Whether the file is gone. It may be another user's."""
        try:
            (self._folder / name).unlink(missing_ok=True)
        except OSError:
            return False
        return True

    def _warn(self, consequence: str) -> None:
        limit = f"The compile cache {self._folder} is limited to {in_units(int(self._limit))}"
        warnings.warn(f"{limit}, {consequence}. Raise {_SETTING}.", CacheWarning, 1)
