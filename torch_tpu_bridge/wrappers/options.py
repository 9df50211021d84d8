"""Where and how a model is to run."""

from typing import NamedTuple

from jax.sharding import Mesh

from ..compile_cache.jit import XlaCompiler
from ..compiler.passes.options import LoRASlots
from ..compiler.primitives.paged_attention import KERNELS
from ..errors import InputError
from ..weights.quantization.scheme import Quantization
from .cache_groups import WindowLimits


class CompileOptions(NamedTuple):
    """The devices that a model is compiled for, and the settings that change its programs.

    Attributes:
        aux_layers: The layers whose inputs a step also returns, as auxiliary hidden states.
        attention_groups: How many groups a stage's devices form. Each holds the KV cache of its own sequences.
        window_limits: With these, sliding-window layers give back the pages behind their windows.
        reuse_trace: Whether the module's fingerprint may stand for its trace. That of one edited in memory may not.
        stack_weights: Whether the weights that a loop reads in turn may share an array.
    """

    compiler: XlaCompiler
    attention: str = "auto"
    layer_loop: bool = True
    quantization: Quantization = Quantization()
    adapters: LoRASlots | None = None
    aux_layers: tuple[int, ...] = ()
    expert_parallel: bool = False
    attention_groups: int = 1
    window_limits: WindowLimits | None = None
    reuse_trace: bool = True
    stack_weights: bool = True


def choose_attention(name: str, mesh: Mesh) -> str:
    """The attention kernel that a user's setting stands for."""
    if name == "auto":
        return "pallas" if mesh.devices.flat[0].platform == "tpu" else "xla"
    if name not in KERNELS:
        raise InputError(f"attention is {name!r}, but it must be auto, pallas or xla.")
    return name
