"""`ttb.enable_torchax`, in processes of their own, since PyTorch's custom device cannot be given back."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_tpu_bridge as ttb

ENABLED_FIRST = """
import torch_tpu_bridge as ttb
ttb.enable_torchax()
import jax.numpy as jnp, torch, torchax
from torchax.interop import call_jax
torchax.enable_globally()

class Sine(torch.nn.Linear):
    def forward(self, x):
        return call_jax(jnp.sin, super().forward(x))

module, x = Sine(3, 2).eval().to("jax"), torch.ones(3, device="jax")
print(jnp.allclose(ttb.compile(module)(x).jax(), module(x).jax()))
"""


def python(*args):
    return subprocess.run([sys.executable, *args], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.e2e
def test_torchax_works_beside_us_after_a_failed_import_and_our_first_use():
    run = python("-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("beside_torchax.py"))
    assert run.returncode == 0, run.stdout


@pytest.mark.e2e
def test_torchax_may_be_enabled_before_our_first_use():
    run = python("-c", ENABLED_FIRST)
    assert run.stdout.endswith("True\n"), run.stdout


def test_a_custom_device_that_is_taken_is_named(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(ttb.UnsupportedError, match="'npu'"):
        ttb.enable_torchax()


@pytest.mark.e2e
def test_the_manuals_code_runs():
    blocks = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/jax.md").read_text())
    run = python("-c", "\n".join(blocks))
    assert re.search(r"(?s)\(1, 384\)\n.*\[3. 3.\]\n.*jax:0\n.*torch.Size\(\[8, 128\]\)\n$", run.stdout), run.stdout
