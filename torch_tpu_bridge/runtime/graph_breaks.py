"""Calls a module that has hooks, with a graph break at each.

A hook is arbitrary Python, so no trace of it is sure to hold at the next call. PyTorch therefore makes the call itself,
and runs the hooks on real tensors. Each `forward` that it reaches is compiled, unless there are hooks further in.
"""

import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

import torch

from ..errors import UnsupportedError
from ..ops.dispatch import is_tracing
from ..tracing.hooks import has_global_hooks, own_hooks
from ..tracing.structure import Objects
from .autograd import AutogradExecutor
from .gradients import gradient_sources, guarded, owed_only_to
from .module_executor import ModuleExecutor, NotSelfContained

_ONE_CALL_AT_A_TIME = threading.RLock()
# The backward pass would run it again uncompiled, and with other random numbers.
_CHECKPOINTED = (
    "Gradient checkpointing does not work in a module that has hooks on its submodules. Remove the hooks, or turn "
    "checkpointing off."
)


def run_with_hooks(
    executor: ModuleExecutor,
    module: torch.nn.Module,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """Let PyTorch make the call, with each hook-free `forward` compiled.

    `call` is `module`'s `__call__` or `forward`. Its results take part in autograd as those of one program do.
    """
    if isinstance(executor, AutogradExecutor):
        with _ONE_CALL_AT_A_TIME, _compiling_forwards(executor, module):
            return call(*args, **kwargs)
    objects = Objects()
    objects.describe((args, dict(kwargs)))
    given = set(objects.known)
    sources = gradient_sources(objects.known.values(), ())
    with _ONE_CALL_AT_A_TIME, _compiling_forwards(executor, module):
        result = call(*args, **kwargs)
    skeleton = objects.describe(result)
    tracked = {
        number: x
        for number, x in objects.known.items()
        if number not in given and torch.is_tensor(x) and x.requires_grad
    }
    for number, tensor in tracked.items():
        constant = not sources and owed_only_to(tensor, module.parameters())
        objects.known[number] = tensor.detach() if constant else guarded(tensor, [tensor])
    return objects.build(skeleton) if tracked else result


def is_running(module: torch.nn.Module) -> bool:
    """Whether this thread is within `run_with_hooks` for the module, as when a hook calls the model's head."""
    forward = vars(module).get("forward")
    return isinstance(forward, _CompiledForward) and forward.thread == threading.get_ident()


class ClassForward(torch.nn.Module):
    """The `forward` of a module's class, without any wrapper that the instance has, such as accelerate's autocast."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)


class _CompiledForward:
    """A compiled replacement for a module's `forward`, installed during one thread's call."""

    def __init__(self, executor: ModuleExecutor, module: torch.nn.Module, checkpoint_depth: int) -> None:
        update_wrapper(self, module.forward, updated=())
        self.thread: int | None = threading.get_ident()
        self._executor = executor
        self._checkpoint_depth = checkpoint_depth
        self._module = module
        self._original = module.forward
        self._shadowed = vars(module).get("forward")

    def install(self) -> None:
        vars(self._module)["forward"] = self

    def remove(self) -> None:
        table = vars(self._module)
        if table.get("forward") is self:
            del table["forward"]
            if self._shadowed is not None:
                table["forward"] = self._shadowed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.thread == threading.get_ident() and not is_tracing() and self._can_compile(args):
            if isinstance(self._executor, AutogradExecutor) and _checkpoint_depth() != self._checkpoint_depth:
                raise UnsupportedError(_CHECKPOINTED)
            try:
                with _original_forwards(self._module.modules()):
                    return self._executor.run(self._module, args, kwargs, alone=True)
            except NotSelfContained:
                pass
            except UnsupportedError as error:
                error.add_note(f"{type(self._module).__name__} is compiled by itself, because the model has hooks.")
                raise
        return self._original(*args, **kwargs)

    def _can_compile(self, args: tuple[Any, ...]) -> bool:
        """Whether no submodule has a hook, and no argument is a nested tensor.

        Libraries' hooks count too: Transformers' write to a collector that a `forward` on the host has set.
        """
        if any(torch.is_tensor(x) and x.is_nested for x in args):  # `nn.TransformerEncoder` makes these on the host
            return False
        _, *submodules = self._module.modules()
        if not submodules:
            return True
        return not (any(map(own_hooks, submodules)) or has_global_hooks())


def _checkpoint_depth() -> int:
    """How many frames of `torch.utils.checkpoint` this thread is in."""
    return sum(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))


@contextmanager
def _compiling_forwards(executor: ModuleExecutor, root: torch.nn.Module) -> Iterator[None]:
    """Install a `_CompiledForward` on `root` and on each submodule that has none."""
    modules = {id(vars(module)): getattr(module, "_uncompiled", module) for module in root.modules()}
    depth = _checkpoint_depth()
    forwards = [_CompiledForward(executor, module, depth) for module in modules.values() if not is_running(module)]
    try:
        for forward in forwards:
            forward.install()
        yield
    finally:
        for forward in forwards:
            forward.thread = None
            forward.remove()


@contextmanager
def _original_forwards(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Take the replacements off these modules for a while.

    A program's key covers a module's attributes, and must not include the replacements, which are new at each call.
    """
    forwards = [vars(module)["forward"] for module in modules if is_running(module)]
    try:
        for forward in forwards:
            forward.remove()
        yield
    finally:
        for forward in forwards:
            forward.install()
