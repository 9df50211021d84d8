"""Patches to PyTorch under which torchax is imported."""

import importlib
import os
from contextlib import ExitStack
from functools import cache
from types import ModuleType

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


class _RemovedOperator:
    """A placeholder for an operator or overload that is gone. It is a key in torchax's tables, and never matches."""

    def __getattr__(self, overload: str) -> "_RemovedOperator":
        if overload.startswith("__"):
            raise AttributeError(overload)
        return _RemovedOperator()


def _do_nothing(*args: object) -> None:
    """Stands for a function by which torchax would change the process's PyTorch."""


@cache
def import_torchax() -> ModuleType:
    """Import torchax and its ATen lowerings, and leave the rest of the process's PyTorch as it was.

    torchax names operators that PyTorch has removed, so they get placeholders. Drop those when it imports without them.

    It also claims PyTorch's one custom device, turns off the fast path of `nn.MultiheadAttention` and opts in to
    libtpu's telemetry. We use none of that. Stop masking it when torchax does it on request and not on import.
    """
    import torch

    aten = torch.ops.aten
    with ExitStack() as patches:
        for operator in REMOVED_OPERATORS:
            patches.enter_context(replaced(aten, operator, _RemovedOperator()))
        for operator, overloads in REMOVED_OVERLOADS.items():
            for overload in overloads.split():
                patches.enter_context(replaced(getattr(aten, operator), overload, _RemovedOperator()))
        patches.enter_context(replaced(torch.utils, "rename_privateuse1_backend", _do_nothing))
        patches.enter_context(replaced(torch, "_register_device_module", _do_nothing))
        patches.enter_context(replaced(torch.backends.mha, "set_fastpath_enabled", _do_nothing))
        if _TELEMETRY not in os.environ:
            patches.callback(os.environ.pop, _TELEMETRY, None)
        importlib.import_module("torchax.ops.jaten")
    return importlib.import_module("torchax")
