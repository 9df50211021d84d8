"""Patches to Transformers."""

import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from .patching import replaced

# Threads may enter and leave in any order, so the patches of all of them are undone from one stack.
_READERS: list[ExitStack] = []
_READERS_LOCK = threading.Lock()


@contextmanager
def configs_in_any_encoding() -> Iterator[None]:
    """Within this, a config file may be in any encoding that JSON allows.

    Transformers refuses a config that an editor saved with a byte order mark. Drop this when it does not.
    """
    _push_reader()
    try:
        yield
    finally:
        with _READERS_LOCK:
            _READERS.pop().close()


@cache
def always_read_configs_in_any_encoding() -> None:
    """As `configs_in_any_encoding`, for the rest of the process, and to be dropped with it.

    vLLM reads configs in many places, and passes over a generation config that fails.
    """
    _push_reader()


def _push_reader() -> None:
    from transformers import GenerationConfig, PreTrainedConfig

    def read(_: type, file: str) -> dict[str, Any]:
        return PreTrainedConfig._decode_special_floats(json.loads(Path(file).read_bytes()))

    with _READERS_LOCK:
        patches = ExitStack()
        _READERS.append(patches)
        for config_class in GenerationConfig, PreTrainedConfig:
            patches.enter_context(replaced(config_class, "_dict_from_json_file", classmethod(read)))
