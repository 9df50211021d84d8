"""A hash of all that a module's trace could depend on, made without running it. The values of weights are left out."""

import enum
import hashlib
import inspect
import os
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig

from .named_weights import NamedWeights

_PLAIN = bool | int | float | str | bytes | enum.Enum | torch.dtype | range | None
# Where a checkpoint lies has no effect, and nor has whatever a library keeps for its own bookkeeping.
_UNRELATED = {"_name_or_path", "name_or_path", "_commit_hash", "generation_config", "warnings_issued"}
# Code that no trace runs, and that depends on what the process has done before. Transformers adds the first to every
# module when it initializes a model's weights. vLLM wraps the second, before or after Transformers imports it by name.
# pytest rewrites the third.
_UNSTABLE = "smart_apply", "get_class_in_module", "snapshot_download"
# The first use of `torch.compile` wraps these methods of `Module`. What they do shows in a module's attributes.
_CONSTRUCTORS = "__init__", "__setstate__"
_DEPTH = 4
_INSTALLED = (
    *(str(Path(str(package.__file__)).parents[1]) + os.sep for package in (torch, transformers)),
    *(str(folder) + os.sep for folder in (Path(os.__file__).parent, Path(__file__).parents[1])),
)


class Fingerprint(NamedTuple):
    """A module's hash. It is `complete` if all the code is an installed library's: a user's own may read anything."""

    digest: str
    complete: bool


def fingerprint(weights: NamedWeights) -> Fingerprint:
    """A module's fingerprint.

    It covers each part's attributes and hooks, its class's folder, and the functions there as they are now.
    So a patch made in a notebook counts, as an edit of the file does.
    """
    root = weights.module
    kinds = dict.fromkeys(kind for part in root.modules() for kind in type(part).__mro__)
    # Python's builtins are left out, since IPython adds `display` to them and Ray replaces `print`.
    homes = dict.fromkeys(kind.__module__ for kind in kinds if kind.__module__ != "builtins")
    seen: dict[int, Any] = {id(part): path for path, part in root.named_modules()}
    seen |= {id(x): (name, tuple(x.shape), x.dtype) for name, x in weights.tensors.items()}
    files = set[str]()

    def describe(value: Any, depth: int = _DEPTH) -> Any:
        inner = partial(describe, depth=depth - 1)
        if isinstance(value, _PLAIN):
            return value
        if id(value) in seen:
            return seen[id(value)]
        if isinstance(value, torch.Tensor):  # unless it is tied to a weight, a trace takes it for a constant
            tied = value.is_meta or isinstance(value, torch.nn.Parameter)
            return tuple(value.shape), value.dtype, tied or _hash(value.tolist())
        if isinstance(value, PreTrainedConfig):
            return seen.setdefault(id(value), _hash(describe(vars(value), 2 * _DEPTH)))
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, [describe(constant) for constant in value.co_consts]
        if isinstance(value, FunctionType):
            files.add(str(value.__globals__.get("__file__")))
            captured = [value.__defaults__, value.__kwdefaults__, *_cells(value)] if depth > 0 else []
            return value.__module__, describe(value.__code__), [inner(each) for each in captured]
        if depth > 0:
            if isinstance(value, MethodType | staticmethod | classmethod):
                return describe(value.__func__, depth)
            if isinstance(value, partial):
                return inner(value.func), inner(value.args), inner(value.keywords)
            if isinstance(value, property):
                return inner(value.fget)
            if isinstance(value, dict):  # hooks are numbered by a counter that the whole process shares
                items = value.items() if type(value) is dict else enumerate(value.values())
                return sorted((str(inner(key)), str(inner(x))) for key, x in items if key not in _UNRELATED)
            if isinstance(value, list | tuple):
                return [inner(each) for each in value]
            if isinstance(value, set | frozenset):
                return sorted(str(inner(each)) for each in value)
            if hasattr(value, "tobytes") and not inspect.isclass(value):
                return hashlib.sha256(value.tobytes()).hexdigest()
        if inspect.isclass(value):
            return value.__qualname__
        # Of a helper, its numbers count. A library's own settings hold ports and such, and are for the caller to add.
        name = type(value).__qualname__
        facts = {} if inspect.ismodule(value) else getattr(value, "__dict__", {})
        return name, name.endswith("Config") or [(k, x) for k, x in facts.items() if isinstance(x, int | float)]

    def code_in(owner: Any) -> Any:
        skipped = _CONSTRUCTORS if owner is torch.nn.Module else ()
        members = sorted(vars(owner).items())
        return [(name, describe(value)) for name, value in members if _is_code(name, value) and name not in skipped]

    code = [code_in(kind) for kind in kinds if kind is not object]
    for home in filter(None, map(sys.modules.get, homes)):
        if file := getattr(home, "__file__", None):
            code.append((_sources_hash(Path(file).parent), code_in(home)))
        else:  # a notebook
            code.append(code_in(home))
    parts = [(type(part).__qualname__, describe(vars(part)), list(part._modules)) for part in root.modules()]
    return Fingerprint(_hash((code, parts, list(weights.tensors))), all(file.startswith(_INSTALLED) for file in files))


def _is_code(name: str, value: Any) -> bool:
    if isinstance(value, FunctionType | staticmethod | classmethod | property | partial):
        return name not in _UNSTABLE
    return isinstance(value, bool | int | float) and not name.startswith("__")


def _cells(function: FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            contents.append(cell.cell_contents)
    return contents


@cache
def _sources_hash(folder: Path) -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")) if path.is_file())
    ).hexdigest()


def _hash(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()
