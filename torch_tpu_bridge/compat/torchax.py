"""Patches to torchax, and those to PyTorch under which it is imported."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from ..errors import UnsupportedError
from .patching import replaced

# What torchax 0.0.13 names in its tables and PyTorch 2.13 removed.
REMOVED_OPERATORS = "cholesky", "qr"
REMOVED_OVERLOADS = {
    "all": "dimname dimname_out",
    "index_add": "dimname",
    "index_copy": "dimname",
    "index_copy_": "dimname",
    "index_fill": "Dimname_Scalar Dimname_Tensor",
    "index_fill_": "Dimname_Scalar Dimname_Tensor",
    "norm": "names_ScalarOpt_dim names_ScalarOpt_dim_dtype names_dtype_out names_out",
    "prod": "dim_Dimname",
    "std": "correction_names correction_names_out names_dim names_out",
    "std_mean": "correction_names names_dim",
    "unbind": "Dimname",
}
_TELEMETRY = "ENABLE_RUNTIME_UPTIME_TELEMETRY"
_DEVICE = "jax"
_REDIRECTS = ContextVar[Mapping[str, Callable[..., Any]]]("torchax_redirects")


class _RemovedOperator:
    """A placeholder for an operator or overload that is gone. It is a key in torchax's tables, and never matches."""

    def __getattr__(self, overload: str) -> "_RemovedOperator":
        if overload.startswith("__"):
            raise AttributeError(overload)
        return _RemovedOperator()


def _do_nothing(*args: object) -> None:
    """Stands for a function by which torchax would change the process's PyTorch."""


@contextmanager
def _placeholders() -> Iterator[None]:
    import torch

    aten = torch.ops.aten
    with ExitStack() as patches:
        for operator in REMOVED_OPERATORS:
            patches.enter_context(replaced(aten, operator, _RemovedOperator()))
        for operator, overloads in REMOVED_OVERLOADS.items():
            for overload in overloads.split():
                patches.enter_context(replaced(getattr(aten, operator), overload, _RemovedOperator()))
        yield


def _forget_failed_import() -> None:
    """A failed import leaves the submodules that it got through, and a second would not bind them to the package."""
    if "torchax" not in sys.modules:
        for name in [name for name in sys.modules if name.startswith("torchax.")]:
            del sys.modules[name]


@cache
def import_torchax() -> ModuleType:
    """Import torchax and its ATen lowerings, and leave the rest of the process's PyTorch as it was.

    torchax names operators that PyTorch has removed, so they get placeholders. Drop those when it imports without them.

    It also claims PyTorch's one custom device, turns off the fast path of `nn.MultiheadAttention` and opts in to
    libtpu's telemetry. We use none of that. Stop masking it when torchax does it on request and not on import.
    """
    import torch

    _forget_failed_import()
    with _placeholders(), ExitStack() as patches:
        patches.enter_context(replaced(torch.utils, "rename_privateuse1_backend", _do_nothing))
        patches.enter_context(replaced(torch, "_register_device_module", _do_nothing))
        patches.enter_context(replaced(torch.backends.mha, "set_fastpath_enabled", _do_nothing))
        if _TELEMETRY not in os.environ:
            patches.callback(os.environ.pop, _TELEMETRY, None)
        importlib.import_module("torchax.ops.jaten")
    torchax = importlib.import_module("torchax")
    _allow_redirects(torchax)
    return torchax


def finish_torchax_import() -> None:
    """Do what `import_torchax` left out and torchax's own tensors need: load all its tables, and register its device.

    The fast path of `nn.MultiheadAttention` stays on, since torchax's function mode turns it off where that matters.
    Drop this with the placeholders.

    PyTorch takes that device for its accelerator, and torchax lacks what `fork_rng` and a `DataLoader`'s pinned memory
    then ask of it. So it is reported as unavailable, which torchax's tensors do not mind, until torchax has those.
    """
    import torch

    torchax = import_torchax()
    owner = torch._C._get_privateuse1_backend_name()
    if owner not in ("privateuseone", _DEVICE):
        raise UnsupportedError(f"torchax needs PyTorch's one custom device, which this process has given to {owner!r}.")
    with _placeholders():
        importlib.import_module("torchax.decompositions")
        importlib.import_module("torchax.ops.jtorch")
    if not hasattr(torch, _DEVICE):
        torch.utils.rename_privateuse1_backend(_DEVICE)
        torch._register_device_module(_DEVICE, torchax.device_module)
    vars(torchax.device_module).update(is_available=lambda: False, device_count=lambda: 0)


@contextmanager
def without_torchax_modes() -> Iterator[None]:
    """Within this, PyTorch on this thread is as if torchax were not enabled. Other modes stay.

    Its modes make a torchax tensor of every meta tensor. Drop this when `torchax.disable_temporarily` undoes nested
    entries, survives an exception and minds only its own thread.
    """
    import torch.overrides
    from torch.utils import _python_dispatch

    with ExitStack() as stack:
        if tensor := sys.modules.get("torchax.tensor"):
            function_modes = torch.overrides._get_current_function_mode_stack()
            dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
            stack.enter_context(_without(tensor.XLAFunctionMode, function_modes, torch.overrides))
            stack.enter_context(_without(tensor.XLADispatchMode, dispatch_modes, _python_dispatch))
        yield


@contextmanager
def _without(kind: type, modes: list[Any], owner: Any) -> Iterator[None]:
    """Take the modes of one class out of a stack, which `owner` pushes to and pops from."""

    def exchange(old: list[Any], new: list[Any]) -> None:
        for _ in old:
            owner._pop_mode()
        for mode in new:
            owner._push_mode(mode)

    first = next((index for index, mode in enumerate(modes) if isinstance(mode, kind)), len(modes))
    others = [mode for mode in modes[first:] if not isinstance(mode, kind)]
    exchange(modes[first:], others)
    try:
        yield
    finally:
        exchange(others, modes[first:])


@contextmanager
def redirected_interop(
    *,
    call_jax: Callable[..., Any],
    call_torch: Callable[..., Any],
    jax_view: Callable[[Any], Any],
    torch_view: Callable[[Any], Any],
) -> Iterator[None]:
    """Within this, `torchax.interop` calls these in place of its own on this thread, and torchax cannot be enabled.

    The views take one leaf. torchax's know only its own tensor class. Drop this when they take others.
    """
    redirects = {"call_jax": call_jax, "call_torch": call_torch, "_jax_view": jax_view, "_torch_view": torch_view}
    token = _REDIRECTS.set(redirects | {"enable_torch_modes": _do_nothing, "disable_torch_modes": _do_nothing})
    try:
        yield
    finally:
        _REDIRECTS.reset(token)


def _allow_redirects(torchax: Any) -> None:
    """This comes with the import, before any other code can have taken one of the functions by name."""

    def redirect(owner: object, name: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            return _REDIRECTS.get({}).get(name, original)(*args, **kwargs)

        setattr(owner, name, redirected)

    interop = torchax.interop
    for name in "call_jax", "call_torch", "_jax_view", "_torch_view":
        redirect(interop, name)
    for name in "enable_torch_modes", "disable_torch_modes":
        redirect(torchax.tensor.Environment, name)
    # These took the originals when they were defined.
    interop.jax_view = partial(interop.jax_view.func, interop._jax_view)
    interop.torch_view = partial(interop.torch_view.func, interop._torch_view)
    interop.fori_loop = partial(interop.call_jax, *interop.fori_loop.args)
    interop.j2t_autograd.__defaults__ = (interop.call_jax,)
