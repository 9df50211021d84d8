"""Tells a user's forward hooks, which must run at every call, from those of libraries, which can be traced."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.modules import module as torch_module

# These hooks read only their module and its arguments, and leave nothing behind that a later call reads.
_TRACEABLE = "torch.nn.utils.", "transformers.utils.output_capturing", "torch_tpu_bridge."
# Transformers and PEFT put this on the embeddings for gradient checkpointing.
_REQUIRES_GRAD = re.compile(r"(transformers|peft)\..*\.make_inputs_require_grads?")


def own_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """The hooks that are registered on this very module. Those for the backward pass count if gradients are on."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if torch.is_grad_enabled():
        hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    return hooks


def has_user_hooks(root: torch.nn.Module) -> bool:
    """Whether a call of `root` or of a submodule would run a hook that cannot be traced. Global hooks count."""
    hooks = (hook for module in root.modules() for hook in own_hooks(module))
    return has_global_hooks() or not all(map(_is_traceable, hooks))


def has_global_hooks() -> bool:
    """Whether a user has registered a hook for all modules."""
    hooks = [*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()]
    if torch.is_grad_enabled():
        hooks += [*torch_module._global_backward_pre_hooks.values(), *torch_module._global_backward_hooks.values()]
    return not all(map(_is_traceable, hooks))


def _is_traceable(hook: object) -> bool:
    name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
    return name.startswith(_TRACEABLE) or bool(_REQUIRES_GRAD.fullmatch(name))


@contextmanager
def recording_external_modules(root: torch.nn.Module) -> Iterator[list[torch.nn.Module]]:
    """Collect the modules that this thread calls and that are not submodules of `root`."""
    seen = {id(vars(module)) for module in root.modules()}  # a compiled view shares its module's attributes
    thread = threading.get_ident()
    external_modules: list[torch.nn.Module] = []

    def record(module: torch.nn.Module, _: object) -> None:
        if threading.get_ident() == thread and id(vars(module)) not in seen and not _is_function(module):
            seen.add(id(vars(module)))
            external_modules.append(module)

    with torch_module.register_module_forward_pre_hook(record):
        yield external_modules


def _is_function(module: torch.nn.Module) -> bool:
    """Whether a module only wraps a function.

    Where the `kernels` package is installed, Transformers wraps functions such as its RoPE in modules.
    """
    return type(module).__module__.startswith("kernels.") and not (own_hooks(module) or module.state_dict())
