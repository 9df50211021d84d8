"""Tells a user's forward hooks, which must run at every call, from those of libraries, which can be traced."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as base

# These hooks read only their module and its arguments, and leave nothing behind that a later call reads.
_TRACEABLE = "torch.nn.utils.", "transformers.utils.output_capturing", "torch_tpu_bridge."


def own_hooks(module: torch.nn.Module) -> list[Any]:
    """The forward hooks and pre-hooks that are registered on this very module."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_user_hooks(root: torch.nn.Module) -> bool:
    """Whether a call of `root` or of a submodule would run a hook that cannot be traced. Global hooks count."""
    return has_global_hooks() or not all(_is_traceable(hook) for part in root.modules() for hook in own_hooks(part))


def has_global_hooks() -> bool:
    """Whether a user has registered a forward hook or pre-hook for all modules."""
    return not all(map(_is_traceable, [*base._global_forward_pre_hooks.values(), *base._global_forward_hooks.values()]))


def _is_traceable(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_TRACEABLE)


@contextmanager
def recording_outsiders(root: torch.nn.Module) -> Iterator[list[torch.nn.Module]]:
    """Collect the modules that this thread calls and that are not submodules of `root`."""
    seen = {id(vars(part)) for part in root.modules()}  # a compiled view shares its module's attributes
    thread = threading.get_ident()
    outsiders: list[torch.nn.Module] = []

    def record(part: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() == thread and id(vars(part)) not in seen:
            seen.add(id(vars(part)))
            outsiders.append(part)

    with base.register_module_forward_pre_hook(record):
        yield outsiders
