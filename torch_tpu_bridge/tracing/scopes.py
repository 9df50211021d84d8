"""Marks what a trace records with the name of the module that it came from."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


@contextmanager
def module_scopes(root: torch.nn.Module) -> Iterator[None]:
    """The hooks are global, since a module's own would change it, and PyTorch takes other paths for those with any."""
    names, thread, entered = {id(part): name for name, part in root.named_modules()}, threading.get_ident(), []

    def ours(part: torch.nn.Module) -> bool:
        return threading.get_ident() == thread and bool(names.get(id(part)))

    def enter(part: torch.nn.Module, _: Any) -> None:
        if ours(part):
            entered.append(scope := everything.enter_context(ExitStack()))
            scope.enter_context(jax.named_scope(f"<{names[id(part)]}>"))

    def leave(part: torch.nn.Module, *_: Any) -> None:
        if ours(part) and entered:
            entered.pop().close()

    with ExitStack() as everything:
        everything.enter_context(register_module_forward_pre_hook(enter))
        everything.enter_context(register_module_forward_hook(leave, always_call=True))
        yield
