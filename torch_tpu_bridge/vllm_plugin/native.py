"""vLLM's own model classes, unmodified."""

import re
from functools import partial
from typing import Any, cast

import torch
import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.utils.torch_utils import set_default_torch_dtype

from ..errors import UnsupportedError
from ..wrappers.base import Target
from ..wrappers.fingerprint import fingerprint
from ..wrappers.paged import PagedModel, trace_model, trace_module
from ..wrappers.shelf import Params
from ..wrappers.weights import Weights
from .experts import lower_experts
from .streaming import Handover

_STYLES = {ColumnParallelLinear: "colwise", RowParallelLinear: "rowwise", ReplicatedLinear: "replicate"}


class VllmForCausalLM(PagedModel):
    """The module is built as for one device, on the host, and its memory is not touched until it is loaded."""

    def __init__(self, config: VllmConfig, target: Target) -> None:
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
        settings = vllm.__version__, config.model_config.hf_config.to_json_string(), config.cache_config.sliding_window
        weights = Weights(self.module, {})
        super().__init__(partial(trace_module, self._call, weights), weights, tp_plan, target, *settings)

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            hidden = self.module(input_ids=token_ids[0], positions=positions[0], intermediate_tensors=None)
            return self.module.compute_logits(hidden)

    def load_checkpoint(self) -> Params:
        tensors, places, params, placed = self.weights.tensors, self.shelf.placements, dict[str, Any](), set()
        parameters = {name: tensors[name] for name in places if isinstance(tensors[name], torch.nn.Parameter)}

        def send(name: str, tensor: torch.Tensor) -> None:
            self.shelf.put(params, name, tensor.clone())  # NumPy would pin its memory
            placed.add(name)

        with Handover(parameters, send) as handover, set_default_torch_dtype(self._dtype):
            get_model_loader(self._config.load_config).load_weights(self.module, self._config.model_config)
            finalize_model_weights(self.module, torch.device("cpu"))
        now = Weights(self.module, {})
        replaced = any(now.tensors.get(name) is not tensors[name] for name in places)
        loaded = self._findings("loaded", fingerprint(now).digest)
        if replaced or loaded.remember(lambda: trace_model(self._trace, self.weights).digest()) != self.outline.digest:
            raise UnsupportedError("Loading changes what it computes, so its weights cannot be sharded as they come")
        handover.finish()
        return self._completed(self.weights.with_computed(params, self.shelf, placed))
