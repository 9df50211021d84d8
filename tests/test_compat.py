import subprocess
import sys

import pytest
import torch

import torch_tpu_bridge as ttb
from torch_tpu_bridge import compat


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_torchax_still_needs_the_placeholders():
    assert "AttributeError" in python("import torchax").stderr


@pytest.mark.whole
def test_transformers_still_refuses_a_config_with_a_byte_order_mark(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', "utf-8-sig")
    code = f"import transformers; transformers.AutoConfig.from_pretrained({str(tmp_path)!r})"
    assert "not a valid JSON" in python(code).stderr


def test_importing_torchax_leaves_pytorch_as_it_was():
    assert compat.import_torchax().ops.ops_registry.all_aten_ops
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    assert not any(hasattr(torch.ops.aten, name) for name in compat.REMOVED_OPERATORS)
    for op, names in compat.REMOVED_OVERLOADS.items():
        assert not any(hasattr(getattr(torch.ops.aten, op), name) for name in names.split())


def test_importing_the_package_imports_no_framework():
    assert python("import sys, torch_tpu_bridge.cli; print({'jax', 'torch'} & set(sys.modules))").stdout == "set()\n"


@pytest.mark.parametrize(("length", "kernel"), [(2, 2), (5, 1)])
def test_xla_still_splits_grouped_convolutions_wrongly(length, kernel, monkeypatch):
    module, x = torch.nn.Conv1d(96, 96, kernel, groups=6), torch.randn(4, 96, length)
    torch.testing.assert_close(ttb.compile(module, tensor_parallel=2)(x), module(x))
    monkeypatch.setattr("torch_tpu_bridge.compiler.dynamic_shapes._is_partitioned_wrongly", lambda *_: False)
    assert not torch.allclose(ttb.compile(module, tensor_parallel=2)(x), module(x), atol=0.01)
