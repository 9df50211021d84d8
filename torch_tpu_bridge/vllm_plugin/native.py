"""vLLM's own model classes, unmodified."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, cast

import torch
import vllm
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.utils.torch_utils import set_default_torch_dtype

from ..errors import BridgeError, CheckpointError, UnsupportedError, cause_of
from ..ops.tensor import to_torch
from ..wrappers.base import Target
from ..wrappers.fingerprint import fingerprint
from ..wrappers.paged import PagedModel, trace_model, trace_module
from ..wrappers.shelf import Params
from ..wrappers.weights import Weights
from .experts import lower_experts
from .streaming import Handover, give_back

_STYLES = {ColumnParallelLinear: "colwise", RowParallelLinear: "rowwise", ReplicatedLinear: "replicate"}


class VllmForCausalLM(PagedModel):
    """The module is built as for one device, on the host, and its memory is not touched until it is loaded."""

    def __init__(self, config: VllmConfig, target: Target, own: ModelConfig | None = None) -> None:
        self._config, self._dtype = config, cast(torch.dtype, config.model_config.dtype)
        self._own = own = own or config.model_config
        with set_default_torch_dtype(self._dtype):
            self.module = initialize_model(config, model_config=own).eval()
        lower_experts(self.module)
        tp_plan = {}
        for name, layer in self.module.named_modules():
            if isinstance(layer, AttentionLayerBase) and type(layer) is not Attention:
                raise UnsupportedError(f"It mixes tokens in a {type(layer).__name__}")
            for kind, style in _STYLES.items():
                if isinstance(layer, kind):
                    tp_plan[re.sub(r"\.\d+\.", ".*.", name)] = style
        settings = vllm.__version__, own.hf_config.to_json_string(), config.cache_config.sliding_window
        weights = Weights(self.module, {})
        super().__init__(partial(trace_module, self._call, weights, self.extras), weights, tp_plan, target, *settings)

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            hidden = self.module(input_ids=token_ids[0], positions=positions[0], intermediate_tensors=None)
            return self.module.compute_logits(hidden)

    def load_checkpoint(self) -> Params:
        tensors, places, params, placed = self.weights.tensors, self.shelf.placements, dict[str, Any](), set()

        def send(name: str, tensor: torch.Tensor) -> None:
            self.shelf.put(params, name, tensor.clone())  # NumPy would pin its memory
            placed.add(name)

        with Handover(self._parameters(), send) as handover, set_default_torch_dtype(self._dtype):
            self._fill()
            finalize_model_weights(self.module, torch.device("cpu"))
        now = Weights(self.module, {})
        replaced = any(now.tensors.get(name) is not tensors[name] for name in places)
        loaded = self._findings("loaded", fingerprint(now).digest)
        if replaced or loaded.remember(lambda: trace_model(self._trace, self.weights).digest()) != self.outline.digest:
            raise UnsupportedError("Loading changes what it computes, so its weights cannot be sharded as they come")
        handover.finish()
        return self._completed(self.weights.with_computed(params, self.shelf, placed))

    def _fill(self) -> None:
        get_model_loader(self._config.load_config).load_weights(self.module, self._own)

    def _parameters(self) -> dict[str, torch.Tensor]:
        tensors = self.weights.tensors
        return {name: tensors[name] for name in self.shelf.placements if isinstance(tensors[name], torch.nn.Parameter)}

    def update_weights(self, params: Params, weights: Callable[[], Iterable[Any]]) -> None:
        """The names are a checkpoint's. Where only part of a fused weight is new, the rest is read back."""
        parameters, unread = self._parameters(), dict[str, torch.Tensor]()

        def run(send: Callable[[str, torch.Tensor], None]) -> dict[str, bool]:
            handover = Handover(parameters, send)
            with handover, set_default_torch_dtype(self._dtype):
                self.module.load_weights(handover.noting_unread(tensors(), unread))
            return handover.unsent()

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights():
                if not tensor.is_floating_point() or tensor.itemsize < 2:
                    raise CheckpointError(f"The weight {name} is {tensor.dtype}, which means nothing unscaled.")
                last[:] = [f"{name}, of shape {tuple(tensor.shape)},"]
                yield name, tensor

        def send(name: str, tensor: torch.Tensor) -> None:
            self.shelf.put(params, name, tensor.clone())

        last: list[str] = []
        try:
            unsent = run(lambda name, tensor: None)
        except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
            if isinstance(error, BridgeError):
                raise
            raise CheckpointError(f"The weight {''.join(last)} does not fit the model. {cause_of(error)}.") from error
        for name, skipped in unread.items():  # the head is, if it is tied
            if not any(other not in unread and x.dtype == skipped.dtype and x.equal(skipped) for other, x in weights()):
                raise CheckpointError(
                    f"The weight {name} does not fit the model, or differs from one that it is tied to."
                )
        for name in (name for name, full in unsent.items() if not full):
            parameters[name].detach().copy_(to_torch(self.shelf.get(params, name), parameters[name].dtype))
        for name in run(send):
            send(name, parameters[name])
            give_back(parameters[name])
        params |= self._completed(params)
