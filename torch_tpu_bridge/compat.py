"""Every patch to a dependency, each with the condition for removing it."""

import importlib
import os
from contextlib import ExitStack
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

import torch

# What torchax 0.0.13 names in its tables and PyTorch 2.13 removed. Drop these when torchax imports without them.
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


@cache
def import_torchax() -> ModuleType:
    """Import torchax and its ATen lowerings, and leave the rest of the process's PyTorch as it was.

    torchax also claims PyTorch's one custom device, turns off the fast path of `nn.MultiheadAttention` and opts in to
    libtpu's telemetry. We use none of that. Stop masking it when torchax does it on request and not on import.
    """
    aten: Any = torch.ops.aten
    missing = [(aten, name) for name in REMOVED_OPERATORS]
    missing += [(getattr(aten, op), name) for op, names in REMOVED_OVERLOADS.items() for name in names.split()]
    with ExitStack() as stack:
        for owner, name in missing:
            stack.enter_context(mock.patch.object(owner, name, mock.Mock(), create=True))
        for name in "utils.rename_privateuse1_backend", "_register_device_module", "backends.mha.set_fastpath_enabled":
            stack.enter_context(mock.patch(f"torch.{name}"))
        if "ENABLE_RUNTIME_UPTIME_TELEMETRY" not in os.environ:
            stack.callback(os.environ.pop, "ENABLE_RUNTIME_UPTIME_TELEMETRY", None)
        importlib.import_module("torchax.ops.jaten")
    return importlib.import_module("torchax")
