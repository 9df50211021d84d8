"""A folder of entries, each named by a hash of all that it depends on."""

import hashlib
import os
import pickle
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from ..errors import InputError
from .eviction import NAME, SUFFIX, CacheWarning, Evictor, max_bytes

type CacheOption = str | os.PathLike[str] | bool

_PACKAGES = "jax", "jaxlib", "libtpu", "numpy", "torch", "torchax", "transformers"
_CHECKSUM = hashlib.sha256().digest_size


@dataclass(frozen=True)
class DiskCache:
    """One entry of the compile cache, and the prefix of those `within` it. With no `folder` it keeps nothing.

    The parts of a key must have a `repr` that is the same in every process.
    """

    folder: Path | None = None
    key: str = ""
    evictor: Evictor | None = field(default=None, repr=False, compare=False)

    @staticmethod
    def at(option: CacheOption) -> "DiskCache":
        """The cache for a user's argument: a folder, True for the default one, or False for none. It begins a run."""
        if not isinstance(option, str | os.PathLike | bool) or option == "":
            raise InputError(f"compile_cache is {option!r}, but it must be a folder, True or False.")
        settings = jax.config.values
        if option is False or (option is True and not settings["jax_enable_compilation_cache"]) or not max_bytes():
            return DiskCache()
        if option is True:
            own = str(settings["jax_compilation_cache_dir"] or "")  # JAX also takes a bucket's address
            option = Path(own if own and "://" not in own else os.environ.get("XDG_CACHE_HOME") or "~/.cache", NAME)
        folder = Path(option).expanduser().absolute()
        evictor = Evictor(folder, max_bytes())
        evictor.clear_temporary_files()
        return DiskCache(folder, evictor=evictor).within(versions())

    def within(self, *parts: Any) -> "DiskCache":
        return DiskCache(self.folder, hashlib.sha256(repr((self.key, parts)).encode()).hexdigest(), self.evictor)

    def read(self) -> Any:
        """The entry's value, or None if it is missing or damaged."""
        if not (self.folder and self.evictor):
            return None
        entry = self.folder / f"{self.key}{SUFFIX}"
        with suppress(OSError):
            data = entry.read_bytes()
            payload = data[_CHECKSUM:]
            if data[:_CHECKSUM] == self._checksum(payload):
                self.evictor.mark_used(entry)
                return pickle.loads(payload)
        self.evictor.note_miss(entry)
        return None

    def write(self, value: Any) -> None:
        """Store the entry's value atomically. Older entries make room for it."""
        if not (self.folder and self.evictor):
            return
        payload = pickle.dumps(value)
        entry = self.folder / f"{self.key}{SUFFIX}"
        temporary = self.folder / f".{uuid.uuid4().hex}{SUFFIX}"
        self.evictor.mark_used(entry)  # before another thread can see it
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            temporary.write_bytes(self._checksum(payload) + payload)
            temporary.replace(entry)
        except OSError as error:
            warnings.warn(f"Nothing is kept in the compile cache {self.folder}: {error.strerror}.", CacheWarning, 1)
        finally:
            with suppress(OSError):
                temporary.unlink()
        self.evictor.evict()

    def check_writable(self) -> None:
        with warnings.catch_warnings(action="error", category=CacheWarning):
            try:
                self.write(None)
            except CacheWarning as problem:
                raise InputError(str(problem)) from None

    def remember[T](self, make: Callable[[], T]) -> T:
        """What `make` returned before for this entry, or else what it returns now."""
        kept = self.read()
        if kept is None:
            kept = [make()]
            self.write(kept)
        return kept[0]

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self.key.encode() + payload).digest()


@cache
def versions() -> dict[str, str | None]:
    """Each package's version. A hash of our own source stands for ours, which an edit would not change."""
    found = {name: next((each.version for each in metadata.distributions(name=name)), None) for name in _PACKAGES}
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return found | {NAME: hashlib.sha256(sources).hexdigest()[:16]}
