"""Diagnoses why a model's files cannot be read, and says the way out. It runs only once something has gone wrong."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from ..errors import BridgeError, CheckpointError

_LFS_POINTER = b"version https://git-lfs"
_DOWNLOAD_AGAIN = "Download or copy it again"
_ANY_ENCODING = "config.json", "generation_config.json", "adapter_config.json", "hf_quant_config.json"


def wrong_kind(name: str, wanted: str, files: Iterable[str]) -> str:
    """The error message for a model that has `files`, and not the `wanted` one."""
    paths = sorted(map(PurePath, files))
    nested = [path.parent for path in paths if path.name == "config.json" and path.parent.name]
    advice = "Give a model as Transformers' save_pretrained writes it."
    if PurePath("adapter_config.json") in paths:
        advice = f"It is a PEFT adapter. Load its base model, with adapter={name!r} or --adapter."
    elif any(path.suffix == ".gguf" for path in paths):
        advice = "GGUF is not read. Give the model that it was made from, with quantization if that is too large."
    elif broken := [path for path in paths if str(path) in wanted.split()]:
        advice = f"Its {broken[0]} is a link that leads nowhere. {_DOWNLOAD_AGAIN}."
    elif wanted != "config.json" and any("-of-" in path.name for path in paths):
        advice = "It has shards, but not the .index.json file that lists them. Download or copy that too."
    elif nested and wanted == "config.json":
        advice = f"Its folder {nested[0]} has one, so you may mean that."
    return f"{name} holds no {wanted}. {advice}"


def damage(files: Iterable[Path]) -> str | None:
    """A message that says what is plainly wrong with the first damaged file, or None if none is."""
    for file in files:
        with suppress(OSError), file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return f"{file} is a Git LFS pointer, and not the file. Run `git lfs pull` in its folder."
            if file.suffix == ".safetensors" and (lost := _cut_off(file)):
                return f"{file} is cut off in {lost}. {_DOWNLOAD_AGAIN}."
            if file.suffix == ".json":
                try:
                    settings = json.loads(file.read_bytes() if file.name in _ANY_ENCODING else file.read_text("utf-8"))
                except ValueError as error:
                    return f"{file} is not valid JSON: {error}. Mend it, as UTF-8 with no byte order mark."
                if not isinstance(settings, dict):
                    return f"{file} does not hold a JSON object. {_DOWNLOAD_AGAIN}."
    return None


@contextmanager
def naming_damage(folder: str, *patterns: str) -> Iterator[None]:
    """Wrap another library's loader: if it fails, and a file that fits `patterns` is damaged, raise for that file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BridgeError):
            raise
        files = (file for pattern in patterns for file in sorted(Path(folder).glob(pattern)))
        if fault := damage(files):
            raise CheckpointError(fault) from error
        raise


def _cut_off(file: Path) -> str | None:
    """Where a truncated safetensors file ends, or None if it is not truncated.

    safetensors says only that a short file is incomplete. Its header, if that is intact, says what was lost.
    """
    with file.open("rb") as stream, suppress(ValueError, LookupError, AttributeError, TypeError):
        size = file.stat().st_size
        header_length = int.from_bytes(stream.read(8), "little")
        data_start = 8 + header_length
        if size < data_start:
            return "its header" if stream.read(1) in b"{" else None
        header = json.loads(stream.read(header_length))
        ends = {name: data_start + entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        first_lost = min((name for name, end in ends.items() if end > size), key=ends.__getitem__)
        return f"the weight {first_lost}, at {size:,} of {max(ends.values()):,} bytes"
    return None
