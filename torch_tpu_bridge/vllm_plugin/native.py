"""vLLM's own model classes, unmodified."""

import re
from typing import cast

import torch
from jax.sharding import Mesh
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.utils.torch_utils import set_default_torch_dtype

from ..errors import UnsupportedError
from ..ops.tensor import to_numpy
from ..wrappers.paged import PagedModel, trace_model
from ..wrappers.weights import Params, Weights
from .experts import lower_experts
from .streaming import Handover

_STYLES = {ColumnParallelLinear: "colwise", RowParallelLinear: "rowwise", ReplicatedLinear: "replicate"}


class VllmForCausalLM(PagedModel):
    """The module is built as for one device, on the host, and its memory is not touched until it is loaded."""

    def __init__(self, config: VllmConfig, mesh: Mesh) -> None:
        self._config, self._dtype = config, cast(torch.dtype, config.model_config.dtype)
        with set_default_torch_dtype(self._dtype):
            self.module = initialize_model(config).eval()
        lower_experts(self.module)
        tp_plan = {}
        for name, layer in self.module.named_modules():
            if isinstance(layer, AttentionLayerBase) and type(layer) is not Attention:
                raise UnsupportedError(f"It mixes tokens in a {type(layer).__name__}")
            for kind, style in _STYLES.items():
                if isinstance(layer, kind):
                    tp_plan[re.sub(r"\.\d+\.", ".*.", name)] = style
        super().__init__(self._call, Weights(self.module, {}), tp_plan, mesh)

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        with set_forward_context(None, self._config):
            hidden = self.module(input_ids=token_ids[0], positions=positions[0], intermediate_tensors=None)
            return self.module.compute_logits(hidden)

    def load_checkpoint(self) -> Params:
        tensors, params = self.weights.tensors, {}
        parameters = {name: tensors[name] for name in self.placements if isinstance(tensors[name], torch.nn.Parameter)}

        def send(name: str, tensor: torch.Tensor) -> None:
            params[name] = self.placements[name].put(to_numpy(tensor.clone()))  # NumPy would pin its memory

        with Handover(parameters, send) as handover, set_default_torch_dtype(self._dtype):
            get_model_loader(self._config.load_config).load_weights(self.module, self._config.model_config)
            finalize_model_weights(self.module, torch.device("cpu"))
        now = Weights(self.module, {})
        replaced = any(now.tensors.get(name) is not tensors[name] for name in self.placements)
        if replaced or not trace_model(self._call, now).same_as(self.program):
            raise UnsupportedError("Loading changes what it computes, so its weights cannot be sharded as they come")
        handover.finish()
        return self.weights.with_computed(params, self.placements)
