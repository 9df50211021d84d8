"""Why a model's files cannot be read, and the way out. These look only once something has gone wrong."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from ..errors import BridgeError, CheckpointError

_POINTER = b"version https://git-lfs"
_AGAIN = "Download or copy it again"
_ANY_ENCODING = "config.json", "generation_config.json", "adapter_config.json", "hf_quant_config.json"


def wrong_kind(name: str, wanted: str, files: Iterable[str]) -> str:
    """For a model that has `files`, and not the `wanted` one."""
    paths = sorted(map(PurePath, files))
    nested = [path.parent for path in paths if path.name == "config.json" and path.parent.name]
    advice = "Give a model as Transformers' save_pretrained writes it."
    if PurePath("adapter_config.json") in paths:
        advice = f"It is a PEFT adapter. Load its base model, with adapter={name!r} or --adapter."
    elif any(path.suffix == ".gguf" for path in paths):
        advice = "GGUF is not read. Give the model that it was made from, with quantization if that is too large."
    elif broken := [path for path in paths if str(path) in wanted.split()]:
        advice = f"Its {broken[0]} is a link that leads nowhere. {_AGAIN}."
    elif wanted != "config.json" and any("-of-" in path.name for path in paths):
        advice = "It has shards, but not the .index.json file that lists them. Download or copy that too."
    elif nested and wanted == "config.json":
        advice = f"Its folder {nested[0]} has one, so you may mean that."
    return f"{name} holds no {wanted}. {advice}"


def damage(files: Iterable[Path]) -> str | None:
    """What is plainly wrong with the first of them that is damaged."""
    for file in files:
        with suppress(OSError), file.open("rb") as stream:
            if stream.read(len(_POINTER)) == _POINTER:
                return f"{file} is a Git LFS pointer, and not the file. Run `git lfs pull` in its folder."
            if file.suffix == ".safetensors" and (lost := _cut_off(file)):
                return f"{file} is cut off in {lost}. {_AGAIN}."
            if file.suffix == ".json":
                try:
                    settings = json.loads(file.read_bytes() if file.name in _ANY_ENCODING else file.read_text("utf-8"))
                except ValueError as error:
                    return f"{file} is not valid JSON: {error}. Mend it, as UTF-8 with no byte order mark."
                if not isinstance(settings, dict):
                    return f"{file} does not hold a JSON object. {_AGAIN}."
    return None


@contextmanager
def naming_damage(folder: str, *patterns: str) -> Iterator[None]:
    """For another library's loader: if it fails, and one of the files that `patterns` fit is damaged, say so."""
    try:
        yield
    except Exception as error:
        files = (file for pattern in patterns for file in sorted(Path(folder).glob(pattern)))
        if not isinstance(error, BridgeError) and (fault := damage(files)):
            raise CheckpointError(fault) from error
        raise


def _cut_off(file: Path) -> str | None:
    """safetensors says only that a short file is incomplete. Its header, if that is whole, says what was lost."""
    with file.open("rb") as stream, suppress(ValueError, LookupError, AttributeError, TypeError):
        size, length = file.stat().st_size, int.from_bytes(stream.read(8), "little")
        if size < 8 + length:
            return "its header" if stream.read(1) in b"{" else None
        header = json.loads(stream.read(length))
        ends = {name: 8 + length + entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        name = min((name for name, end in ends.items() if end > size), key=ends.__getitem__)
        return f"the weight {name}, at {size:,} of {max(ends.values()):,} bytes"
    return None
