"""Makes the classes that a module returns, such as `ModelOutput`s and caches, nodes of JAX's pytrees."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import torch
from jax.tree_util import DictKey, GetAttrKey

from ..tracing.structure import Branch, Skeleton, walk

_PLAIN = bool, int, float, str, type(None)


class _Fields(NamedTuple):
    """An object's keys, the names of its attributes that are children, and its other attributes with their values."""

    keys: tuple[Any, ...]
    names: tuple[str, ...]
    static: tuple[tuple[str, Any], ...]


def register_classes(skeleton: Skeleton) -> None:
    """Register the class of each object in a skeleton, unless JAX knows it."""
    for kind in {node.kind for node in walk(skeleton) if isinstance(node, Branch) and node.kind}:
        name = f"{kind.__module__}.{kind.__qualname__}"
        if issubclass(kind, tuple):
            if hasattr(kind, "_fields"):
                _unless_registered(jax.export.register_namedtuple_serialization, kind, serialized_name=name)
            elif not jax.tree_util.is_tree_node(kind):  # as `torch.max` returns
                jax.tree_util.register_pytree_node(kind, lambda x: (tuple(x), type(x)), lambda kind, x: kind(x))
        elif not jax.tree_util.is_tree_node(kind):
            jax.tree_util.register_pytree_with_keys(kind, _flatten, partial(_unflatten, kind))
            codec = {"serialize_auxdata": _serialize, "deserialize_auxdata": _deserialize}
            _unless_registered(jax.export.register_pytree_node_serialization, kind, serialized_name=name, **codec)


def _unless_registered(register: Callable[..., object], kind: type, **options: Any) -> None:
    with suppress(ValueError):  # a user has done it, or another class has this name
        register(kind, **options)


def _flatten(x: Any) -> tuple[list[tuple[Any, Any]], _Fields]:
    """An object's children and static fields. A `ModelOutput` has each item as an attribute too, which counts once."""
    items = dict(x.items() if isinstance(x, dict) else enumerate(x) if isinstance(x, list) else ())
    attributes = vars(x) if hasattr(x, "__dict__") else {name: getattr(x, name) for name in x.__slots__}
    attributes = {name: value for name, value in attributes.items() if name not in items}
    static = {name: value for name, value in attributes.items() if _is_static(value)}
    names = [name for name in attributes if name not in static]
    children: list[tuple[Any, Any]] = [(DictKey(key), value) for key, value in items.items()]
    children += [(GetAttrKey(name), attributes[name]) for name in names]
    return children, _Fields(tuple(items), tuple(names), tuple(static.items()))


def _is_static(x: object) -> bool:
    return isinstance(x, (*_PLAIN, torch.dtype, torch.device)) or callable(x)


def _unflatten(kind: Any, fields: _Fields, children: Any) -> Any:
    instance = kind.__new__(kind)
    children = iter(children)
    for key, child in zip(fields.keys, children, strict=False):
        if isinstance(instance, list):
            instance.append(child)
        else:
            instance[key] = child
    for name, value in *zip(fields.names, children, strict=True), *fields.static:
        object.__setattr__(instance, name, value)
    return instance


def _serialize(fields: _Fields) -> bytes:
    def describe(x: object) -> dict[str, str]:
        if not isinstance(x, torch.dtype | torch.device):
            raise TypeError(f"A result that holds {x!r} cannot be serialized. Export a function that returns arrays.")
        return {type(x).__name__: str(x).removeprefix("torch.")}

    return json.dumps(fields, default=describe).encode()


def _deserialize(data: bytes) -> _Fields:
    def build(described: dict[str, str]) -> object:
        return torch.device(described["device"]) if "device" in described else getattr(torch, described["dtype"])

    keys, names, static = json.loads(bytes(data), object_hook=build)
    return _Fields(tuple(keys), tuple(names), tuple(map(tuple, static)))
