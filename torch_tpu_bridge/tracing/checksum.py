"""A checksum of a tensor's memory, which sees the writes that PyTorch's version counter does not.

Those come from `.data`, NumPy, fused optimizers and batch norm. Reading every weight at every call would take longer
than the call, so a large tensor is read only where neither PyTorch nor the kernel can vouch for it.
"""

import mmap
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..ops.memory import Strided

_SMALL_BYTES = 1 << 15
_SAMPLE_BYTES = 64
_ROW_WORDS = 1021  # a prime, so that rows do not line up with a matrix's
_PRIVATE_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) ...p \S+ \S+ [1-9]", re.MULTILINE)
# The top three bits of an entry of Linux's pagemap.
_PRESENT = 4
_SWAPPED = 2
_FILE_BACKED = 1

_watched = WeakIdKeyDictionary()  # for each storage that was marked copy-on-write: the bytes read, and their checksum
_mapped = WeakIdKeyDictionary()  # for each storage: its address, and whether that is in a private mapping of a file


def checksum(tensor: torch.Tensor) -> int:
    """A number that changes when any entry does. It compares a tensor with itself, and not with another."""
    if tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return 0
    if not tensor.is_cpu:
        return checksum(tensor.cpu())
    storage = tensor.untyped_storage()
    start = int(tensor.storage_offset()) * tensor.itemsize
    stop = Strided.of(tensor).end * tensor.itemsize
    extent = slice(start, stop)
    if stop - start <= _SMALL_BYTES:
        return zlib.crc32(_bytes(storage)[extent])
    known_extent, known_digest = _watched.pop(storage, (None, 0))
    if known_extent == extent and torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        _watched[storage] = known_extent, known_digest
        return known_digest
    digest = _read(storage, extent)
    if isinstance(tensor, torch.nn.Parameter) and not _is_mapped(storage) and _watch(tensor):
        _watched[storage] = extent, digest
    return digest


def _watch(tensor: torch.Tensor) -> bool:
    """Mark a tensor copy-on-write, if possible. Any write clears the mark, and with no clone alive copies nothing."""
    if torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2:
        return False  # an alias may be a NumPy array's, which writes through a pointer that it already has
    with suppress(RuntimeError):  # the memory is not PyTorch's own
        torch._lazy_clone(tensor)
        return True
    return False


def _read(storage: torch.UntypedStorage, extent: slice) -> int:
    """Hash a storage's bytes. Of a memory-mapped file, only the dirty pages and a sample are read."""
    data = _bytes(storage)[extent]
    sample = data[:: len(data) // _SAMPLE_BYTES | 1].tobytes()  # a mapped file may itself be overwritten
    dirty = _dirty_span(data) if _is_mapped(storage) else slice(None)
    return hash((sample, _digest(data[dirty])))


def _bytes(storage: torch.UntypedStorage) -> np.ndarray:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _digest(data: np.ndarray) -> int:
    """The CRC of the row and column sums of the data's 64-bit words, which is three times as fast as that of all."""
    size = len(data) - len(data) % (8 * _ROW_WORDS)
    words = data[:size].view(np.uint64).reshape(-1, _ROW_WORDS)
    sums = [words.sum(0).tobytes(), words.sum(1).tobytes()] if size else []
    return zlib.crc32(b"".join([*sums, data[size:].tobytes()]))


def _is_mapped(storage: torch.UntypedStorage) -> bool:
    """Whether it is memory-mapped as `from_pretrained` leaves weights, so that a write makes a copy of its page."""
    address = storage.data_ptr()
    known_address, mapped = _mapped.get(storage, (None, False))
    if address != known_address:  # `share_memory_` moves a storage
        mappings = []
        with suppress(OSError):
            mappings = _PRIVATE_FILE_MAPPING.findall(Path("/proc/self/maps").read_bytes())
        mapped = any(int(start, 16) <= address < int(end, 16) for start, end in mappings)
        _mapped[storage] = address, mapped
    return mapped


def _dirty_span(data: np.ndarray) -> slice:
    """The bytes from the first to the last page that is no longer the file's own. All, if the kernel does not say."""
    first, page_offset = divmod(data.ctypes.data, mmap.PAGESIZE)
    count = -(-(page_offset + len(data)) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            flags = np.frombuffer(os.pread(pagemap.fileno(), 8 * count, 8 * first), np.uint64) >> 61
    except OSError:
        return slice(None)
    if len(flags) != count or not flags[0] & _PRESENT:  # the first page has just been read
        return slice(None)
    allocated = flags & (_PRESENT | _SWAPPED) != 0
    anonymous = flags & _FILE_BACKED == 0
    pages = np.flatnonzero(allocated & anonymous)
    if not len(pages):
        return slice(0)
    start = max(pages[0] * mmap.PAGESIZE - page_offset, 0)
    stop = (pages[-1] + 1) * mmap.PAGESIZE - page_offset
    return slice(start, stop)
