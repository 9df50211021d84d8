"""Labels each traced operation with the name of the submodule that it came from."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


@contextmanager
def module_scopes(root: torch.nn.Module) -> Iterator[None]:
    """Run each submodule that this thread calls in a `jax.named_scope` of its name.

    The hooks are global, since a module's own would change it, and PyTorch takes other paths for those with any.
    """
    names = {id(module): name for name, module in root.named_modules()}
    thread = threading.get_ident()
    open_scopes: list[ExitStack] = []

    def is_submodule(module: torch.nn.Module) -> bool:
        return threading.get_ident() == thread and bool(names.get(id(module)))

    def enter(module: torch.nn.Module, _: object) -> None:
        if is_submodule(module):
            scope = cleanup.enter_context(ExitStack())
            open_scopes.append(scope)
            scope.enter_context(jax.named_scope(f"<{names[id(module)]}>"))

    def leave(module: torch.nn.Module, *_: object) -> None:
        if is_submodule(module) and open_scopes:
            open_scopes.pop().close()

    with ExitStack() as cleanup:
        cleanup.enter_context(register_module_forward_pre_hook(enter))
        cleanup.enter_context(register_module_forward_hook(leave, always_call=True))
        yield
