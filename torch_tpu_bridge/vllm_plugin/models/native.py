"""vLLM's own model classes, unmodified."""

import re
import warnings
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
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.utils.torch_utils import set_default_torch_dtype

from ... import compat
from ...blame import delegates, model_code
from ...errors import BridgeError, CheckpointError, UnsupportedError, cause_of
from ...ops.tensor import to_torch
from ...tracing.empty import allocate, build_empty
from ...tracing.fingerprint import fingerprint
from ...tracing.named_weights import NamedWeights
from ...weights.conversion import OBSOLETE
from ...weights.store import Params
from ...wrappers.options import CompileOptions
from ...wrappers.paged import PagedModel
from ...wrappers.paged_trace import trace_module
from .attention import BridgeAttentionImpl
from .experts import lower_experts
from .streaming import WeightStreamer, give_back
from .weight_files import make_loader

_STYLES = {ColumnParallelLinear: "colwise", RowParallelLinear: "rowwise", ReplicatedLinear: "replicate"}


def build_vllm_module(config: VllmConfig, settings: ModelConfig) -> Any:
    """vLLM's class as for one device, with its large parameters on the meta device. All its attention is ours."""
    from vllm.model_executor.models.transformers import base as transformers_backend  # its import is slow

    @delegates
    def construct() -> Any:
        config.compilation_config.static_forward_context = {}
        config.compilation_config.static_all_moe_layers = []
        with set_default_torch_dtype(cast(torch.dtype, config.model_config.dtype)):
            return initialize_model(config, model_config=settings).eval()

    compat.leave_transformers_classes_alone(transformers_backend)
    with model_code(), torch.random.fork_rng(devices=[]):
        module = build_empty(construct)
    lower_experts(module)
    for layer in module.modules():
        if isinstance(layer, AttentionLayerBase) and type(layer) is not Attention:
            raise UnsupportedError(f"It mixes tokens in a {type(layer).__name__}")
        if isinstance(layer, Attention) and type(layer.impl) is not BridgeAttentionImpl:
            raise UnsupportedError(f"It names its own attention back end, {layer.attn_backend.__name__}")
    return module


def call_vllm_module(module: Any, config: VllmConfig, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The logits of one sequence. The arguments are `[1, tokens]`."""
    with set_current_vllm_config(config), set_forward_context(None, config), model_code():
        hidden = module(input_ids=token_ids[0], positions=positions[0], intermediate_tensors=None)
        return module.compute_logits(hidden)


def load_vllm_module(module: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Load weights into vLLM's module on the host. A parameter that gets no weight is NaN."""
    _allocate_all(module)
    for parameter in module.parameters():
        if parameter.is_floating_point():
            parameter.detach().fill_(torch.nan)
    with model_code():
        module.load_weights(weights)
        finalize_model_weights(module, torch.device("cpu"))


def _allocate_all(module: torch.nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.is_meta:
            allocate(parameter)


def _is_obsolete(name: str) -> bool:
    return bool(re.search("|".join(OBSOLETE), name))


class VllmForCausalLM(PagedModel):
    """One of vLLM's classes. It is loaded on the host, where only the weights that are on their way take memory."""

    _unused: frozenset[str] = frozenset()  # saved weights, such as an MTP layer's

    def __init__(self, config: VllmConfig, options: CompileOptions, own: ModelConfig | None = None) -> None:
        self._config = config
        self._dtype = cast(torch.dtype, config.model_config.dtype)
        own = own or config.model_config
        self._own = own
        self.module = build_vllm_module(config, own)
        tp_plan = {}
        for name, layer in self.module.named_modules():
            for kind, style in _STYLES.items():
                if isinstance(layer, kind):
                    tp_plan[re.sub(r"\.\d+\.", ".*.", name)] = style
        settings = vllm.__version__, own.hf_config.to_json_string(), config.cache_config.sliding_window
        weights = NamedWeights(self.module, {})
        trace_at = partial(trace_module, self._call, weights, self.token_inputs)
        super().__init__(trace_at, weights, tp_plan, options, *settings)

    @property
    def implementation(self) -> str:
        return f"vLLM's {type(self.module).__module__}.{type(self.module).__name__}"

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor) -> Any:
        return call_vllm_module(self.module, self._config, token_ids, positions), {}

    def check_weights_are_used(self) -> None:
        """Raise if a parameter of the language model cannot affect the logits, as when a GPU kernel is skipped."""
        language = self.module
        if supports_multimodal(type(language)):
            with model_code():
                language = language.get_language_model()
        wanted = {id(parameter) for parameter in language.parameters() if parameter.numel()}
        for name, tensor in self.weights.tensors.items():
            if id(tensor) in wanted and name not in self.param_store.placements:
                raise UnsupportedError(f"Its weight {name} has no effect on the logits")

    def load_checkpoint(self) -> Params:
        """Let vLLM's loader fill the module, and send each weight to the devices as soon as it is complete."""
        params: Params = {}
        placed = set()

        def send(name: str, tensor: torch.Tensor) -> None:
            self.param_store.put(params, name, tensor.clone())  # NumPy would pin its memory
            placed.add(name)

        _allocate_all(self.module)
        with WeightStreamer(self._parameters(), send) as streamer, set_default_torch_dtype(self._dtype), model_code():
            self._fill(streamer)
            finalize_model_weights(self.module, torch.device("cpu"))
        if self._loading_changed_it():
            raise UnsupportedError("Loading changes what it computes, so its weights cannot be sharded as they come")
        streamer.finish()
        return self._after_loading(self.loader.with_computed(params, placed))

    def _loading_changed_it(self) -> bool:
        now = NamedWeights(self.module, {})
        if any(now.tensors.get(name) is not self.weights.tensors[name] for name in self.param_store.placements):
            return True
        entry = self.trace_cache.entry("loaded", fingerprint(now).digest)
        return entry.remember(lambda: self.trace().digest()) != self.model_spec.digest

    @delegates
    def _fill(self, streamer: WeightStreamer) -> None:
        loader = make_loader(self._config, self._own)
        saved = loader.get_all_weights
        skipped: list[str] = []
        loader.get_all_weights = lambda *args: streamer.noting_unread(saved(*args), lambda key, _: skipped.append(key))
        loader.load_weights(self.module, self._own)
        self._unused = frozenset(skipped)
        if unused := [key for key in skipped if not _is_obsolete(key)]:
            model = type(self.module).__name__
            examples = ", ".join(unused[:5])
            warnings.warn(f"{model} has no use for {len(unused)} saved weights: {examples}", stacklevel=2)

    def _parameters(self) -> dict[str, torch.Tensor]:
        tensors = self.weights.tensors
        return {
            name: tensors[name] for name in self.param_store.placements if isinstance(tensors[name], torch.nn.Parameter)
        }

    def update_weights(self, params: Params, weights: Callable[[], Iterable[Any]]) -> None:
        """Replace weights, by a checkpoint's names. Where only part of a fused weight is new, the rest is read back."""
        self._update(params, weights, whole=False)

    def reload_weights(self, params: Params, weights: Callable[[], Iterable[Any]]) -> None:
        """Replace every weight by a checkpoint's. It may also have those that the first load had no use for."""
        self._update(params, lambda: (each for each in weights() if not _is_obsolete(each[0])), whole=True)

    def _update(self, params: Params, weights: Callable[[], Iterable[Any]], whole: bool) -> None:
        """Run vLLM's loader twice: to check the weights, and then to send them."""
        _allocate_all(self.module)
        parameters = self._parameters()
        unread: dict[str, torch.Tensor] = {}
        last: list[str] = []  # describes the weight that is being loaded

        def run(send: Callable[[str, torch.Tensor], None]) -> dict[str, bool]:
            streamer = WeightStreamer(parameters, send)
            with streamer, set_default_torch_dtype(self._dtype):
                self.module.load_weights(streamer.noting_unread(tensors(), unread.__setitem__))
            return streamer.unsent()

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights():
                if not tensor.is_floating_point() or tensor.itemsize < 2:
                    raise CheckpointError(f"The weight {name} is {tensor.dtype}, which means nothing unscaled.")
                last[:] = [f"{name}, of shape {tuple(tensor.shape)},"]
                yield name, tensor

        def send(name: str, tensor: torch.Tensor) -> None:
            self.param_store.put(params, name, tensor.clone())

        filled: set[str] = set()
        try:
            unsent = run(lambda name, tensor: filled.add(name))
        except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
            if isinstance(error, BridgeError):
                raise
            raise CheckpointError(f"The weight {''.join(last)} does not fit the model. {cause_of(error)}.") from error
        missing = [name for name in parameters if name not in filled and not unsent.get(name)]
        if whole and missing:
            raise CheckpointError(f"Weights are missing, in whole or in part: {', '.join(missing[:5])}.")
        for name, skipped in unread.items():  # a tied head goes unread
            if whole and name in self._unused:
                continue
            if not any(other not in unread and x.dtype == skipped.dtype and x.equal(skipped) for other, x in weights()):
                raise CheckpointError(
                    f"The weight {name} does not fit the model, or differs from one that it is tied to."
                )
        for name in (name for name, full in unsent.items() if not full):
            parameters[name].detach().copy_(to_torch(self.param_store.get(params, name), parameters[name].dtype))
        for name in run(send):
            send(name, parameters[name])
            give_back(parameters[name])
        params |= self._after_loading(params)
