"""The patches to JAX, PyTorch, torchax and Transformers. A test of the unpatched dependency names its patches."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import unpatched
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

import torch_tpu_bridge as ttb
from torch_tpu_bridge import compat


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def patches():
    """The public functions of every module in `compat`, but for the one that applies a patch."""
    found = {}
    for info in pkgutil.walk_packages(compat.__path__, f"{compat.__name__}."):
        for name, member in vars(importlib.import_module(info.name)).items():
            is_defined_here = inspect.isroutine(member) and member.__module__ == info.name
            if is_defined_here and not name.startswith("_") and member is not compat.replaced:
                found[name] = member
    return found


def justified():
    """The names in each test's docstring of the form "Once this fails, `compat.NAME` can go."."""
    names = set()
    for file in Path(__file__).parent.rglob("test_*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                docstring = ast.get_docstring(node) or ""
                if docstring.startswith("Once this fails"):
                    names.update(re.findall(r"`compat\.(\w+)`", docstring))
    return names


def test_every_patch_has_a_test_that_fails_once_it_can_go():
    assert justified() == patches().keys()


def test_every_patch_is_exported_and_says_when_to_drop_it():
    for name, patch in patches().items():
        assert getattr(compat, name) is patch
        assert "drop" in patch.__doc__.lower(), name


def test_importing_the_package_imports_no_framework():
    frameworks = {"jax", "ray", "torch", "transformers", "vllm"}
    code = f"import sys, torch_tpu_bridge.cli, torch_tpu_bridge.compat; print({frameworks} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_a_replaced_attribute_is_put_back_as_it_was_even_after_an_error():
    class Base:
        inherited = 1

    class Owner(Base):
        own = classmethod(lambda cls: cls)

    before = dict(vars(Owner))
    for name in "own", "inherited", "absent":
        with pytest.raises(RuntimeError, match="It is 2"), compat.replaced(Owner, name, 2):
            raise RuntimeError(f"It is {getattr(Owner, name)}")
    assert vars(Owner) == before


def test_backward_of_a_constant_still_fails_in_the_engine_with_no_reason():
    """Once this fails, `compat.explain_backward_of_constants` can go, or must follow the error."""
    assert "_engine_run_backward(" in unpatched.source(torch.autograd, "backward")
    with pytest.raises(RuntimeError, match=r"does not require grad and does not have a grad_fn$"):
        torch.autograd.graph._engine_run_backward((torch.ones(()),), (None,), False, False, (), True, True)


def test_torchax_still_needs_the_placeholders():
    """Once this fails, the placeholders of `compat.import_torchax` can go, and `compat.finish_torchax_import`."""
    assert "AttributeError" in python("import torchax").stderr


@pytest.mark.parametrize(
    "call",
    [
        "torch.utils.rename_privateuse1_backend(",
        "torch._register_device_module(",
        "torch.backends.mha.set_fastpath_enabled(",
        "os.environ.setdefault('ENABLE_RUNTIME_UPTIME_TELEMETRY'",
    ],
)
def test_torchax_still_changes_the_process_on_import(call):
    """Once this fails, `compat.import_torchax` need not mask that call."""
    statements = unpatched.syntax(compat.import_torchax()).body
    assert any(ast.unparse(statement).startswith(call) for statement in statements)


def test_importing_torchax_leaves_pytorch_as_it_was():
    assert compat.import_torchax().ops.ops_registry.all_aten_ops
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    assert not any(hasattr(torch.ops.aten, name) for name in compat.REMOVED_OPERATORS)
    for op, names in compat.REMOVED_OVERLOADS.items():
        assert not any(hasattr(getattr(torch.ops.aten, op), name) for name in names.split())


def test_torchaxs_device_still_lacks_what_pytorch_asks_of_an_accelerator():
    """Once this fails, `compat.finish_torchax_import` need not report the device as unavailable."""
    with pytest.raises(TypeError):
        compat.import_torchax().device_module.get_rng_state(0)


def test_torchax_still_stays_disabled_after_an_error():
    """Once this fails, `compat.without_torchax_modes` can go."""
    definition = unpatched.syntax(compat.import_torchax(), "disable_temporarily")
    assert not unpatched.is_guarded(definition, "yield")


def test_torchaxs_interop_still_takes_only_its_own_tensors():
    """Once this fails, `compat.redirected_interop` can go."""
    with pytest.raises(AssertionError, match="Tensor"):
        compat.import_torchax().interop.call_jax(jnp.sin, torch.ones(1))


@pytest.mark.parametrize(
    ("owner", "reader", "file"),
    [(PreTrainedConfig, AutoConfig, "config.json"), (GenerationConfig, GenerationConfig, "generation_config.json")],
)
def test_transformers_still_refuses_a_config_with_a_byte_order_mark(owner, reader, file, tmp_path, monkeypatch):
    """Once this fails, `compat.configs_in_any_encoding` and `compat.always_read_configs_in_any_encoding` can go."""
    original = unpatched.function(inspect.getmodule(owner), owner.__name__, "_dict_from_json_file")
    monkeypatch.setattr(owner, "_dict_from_json_file", original)
    (tmp_path / file).write_text('{"model_type": "llama", "eos_token_id": 7}', "utf-8-sig")
    with compat.configs_in_any_encoding():
        assert reader.from_pretrained(tmp_path).eos_token_id == 7
    with pytest.raises(OSError, match="not a valid JSON"):
        reader.from_pretrained(tmp_path)


def escaped_constant():
    """The tracer of an array that a finished trace closed over, and whether the trace held its value meanwhile."""
    escaped = []

    def function(x):
        tracer = (x + closed_over).parent.in_tracers[1]
        escaped.extend([tracer, tracer.get_const() is not None])

    closed_over = jnp.ones(3)
    jax.make_jaxpr(function)(closed_over)
    return escaped


def test_jax_still_forgets_the_constants_of_a_trace_that_is_over():
    """Once this fails, `compat.keep_constants` can go."""
    tracer, had_value = escaped_constant()
    assert had_value
    assert tracer.get_const() is None


def test_jax_still_takes_a_trace_that_is_over_for_valid():
    """Once this fails, `compat.has_ended` can go."""
    tracer, _ = escaped_constant()
    assert tracer._trace.is_valid()


def test_jax_still_gives_no_value_for_a_tracer_that_depends_on_no_argument():
    """Once this fails, `compat.constant_value` can go."""

    def function(x):
        constant = jnp.arange(3) * 2
        np.testing.assert_array_equal(compat.constant_value(constant), [0, 2, 4])
        assert compat.constant_value(constant + x) is None
        assert constant.to_concrete_value() is None
        with pytest.raises(jax.errors.TracerArrayConversionError), jax.ensure_compile_time_eval():
            np.asarray(constant)

    jax.make_jaxpr(function)(1)


@pytest.mark.parametrize(("length", "kernel"), [(2, 2), (5, 1)])
def test_xla_still_splits_grouped_convolutions_wrongly(length, kernel, monkeypatch):
    module, x = torch.nn.Conv1d(96, 96, kernel, groups=6), torch.randn(4, 96, length)
    torch.testing.assert_close(ttb.compile(module, tensor_parallel=2)(x), module(x))
    monkeypatch.setattr("torch_tpu_bridge.compiler.interpreter._is_partitioned_wrongly", lambda *_: False)
    assert not torch.allclose(ttb.compile(module, tensor_parallel=2)(x), module(x), atol=0.01)


def test_pytorchs_encoder_still_treats_padding_in_two_ways():
    """Once this fails, `compat.encoder_forward` can go."""
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, False], [False, False, True]])
    slow = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert not torch.allclose(encoder(x, src_key_padding_mask=padding), slow, atol=1e-3)


def test_pytorchs_encoder_still_reads_the_values_of_its_mask():
    """Once this fails, `compat.causal_mask_detection` can go."""
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).to("meta")
    with pytest.raises(RuntimeError, match="meta"):
        encoder(torch.empty(2, 3, 8, device="meta"), mask=torch.empty(3, 3, device="meta"))
