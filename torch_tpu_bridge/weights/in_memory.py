"""A Transformers model that is in memory, read as a checkpoint would be. The model itself is left as it is."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import prune
from transformers import GenerationConfig, PreTrainedModel

from ..errors import InputError, UnsupportedError, cause_of
from ..progress import counted
from ..tracing.hooks import has_user_hooks
from ..tracing.user_code import unbound_forward, user_attention_or_experts
from .conversion import Named
from .peft_weights import adapted_layers, base_layer, materialized, merged_state, pruned_names
from .quantization.formats import quantization_settings


class InMemoryModel:
    """A causal language model as it is now, with its PEFT adapters merged and its pruning masks applied."""

    def __init__(self, given: Any) -> None:
        given = getattr(given, "_orig_mod", given)  # from torch.compile
        given = getattr(given, "_uncompiled", given)
        module = given.get_base_model() if hasattr(given, "get_base_model") else given
        self.module = module
        kind = type(module).__name__
        if not (isinstance(module, PreTrainedModel) and module.can_generate()) or module.config.is_encoder_decoder:
            raise InputError(f"{kind} is not a causal language model of Transformers. ttb.compile takes any module.")
        if quantization_settings(module.config):
            raise UnsupportedError(f"This {kind} is quantized in PyTorch. Give load its checkpoint instead.")
        for name, parameter in module.named_parameters():
            if parameter.is_meta:
                raise InputError(f"The weight {name} is on the meta device, and so has no values.")
        _check_copyable(module)
        self.name = module.name_or_path or kind
        self.config = copy.deepcopy(module.config)
        self.config.dtype = module.dtype
        self.generation_config: GenerationConfig = copy.deepcopy(module.generation_config)
        self._state = merged_state(given)

    def empty(self, dtype: torch.dtype) -> PreTrainedModel:
        """The module that `stream` fills."""
        module = weightless_copy(self.module)
        for path, layer in adapted_layers(module).items():
            module.set_submodule(path, _untied(base_layer(layer)))
        for submodule in module.modules():
            submodule.training = False  # `eval` would have Transformers choose hub kernels for the meta device
            for name in pruned_names(submodule):
                prune.remove(_untied(submodule).to("meta"), name)
        if dtype != self.module.dtype:
            _cast(module, dtype)
        _record_ties(module)
        return module

    def stream(self) -> Iterator[Named]:
        """The weights, one at a time, under the names of `empty`."""
        for name in counted(sorted(self._state), "Loading weights", "tensors"):
            yield name, materialized(self._state[name]).detach().cpu()


def _check_copyable(module: PreTrainedModel) -> None:
    """Raise if the copy would lose some of a user's code, or would go on reading the original's weights."""
    way_out = "ttb.compile runs the model as it is."
    if function := user_attention_or_experts(module):
        raise UnsupportedError(f"load has its own attention and experts, which would replace {function}. {way_out}")
    if path := unbound_forward(module):
        raise UnsupportedError(f"The forward of {path} is a plain function, which load cannot copy. {way_out}")
    for path, layer in adapted_layers(module).items():
        if has_user_hooks(layer):
            raise UnsupportedError(f"The hooks within {path} would be lost as its adapter is merged. {way_out}")


def weightless_copy(module: PreTrainedModel) -> PreTrainedModel:
    """A deep copy whose parameters are on the meta device. Its buffers have their values."""
    copies: dict[int, Any] = {}
    for part in module.modules():
        for tensor in filter(torch.is_tensor, (*part._buffers.values(), *vars(part).values())):
            copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
    copies |= {id(parameter): _meta_like(parameter) for parameter in module.parameters()}
    try:
        empty = copy.deepcopy(module, copies)
    except (RuntimeError, TypeError) as error:
        raise UnsupportedError(f"{type(module).__name__} cannot be copied. {cause_of(error)}.") from error
    _record_ties(empty)
    return empty


def _meta_like(parameter: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), requires_grad=False)


def _untied(layer: torch.nn.Module) -> torch.nn.Module:
    """Give the layer parameters of its own, since their values may now differ from those that they were tied to."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        layer.register_parameter(name, _meta_like(parameter))
    return layer


def _record_ties(module: PreTrainedModel) -> None:
    """Keep, of the ties that the config asked for, those that still hold."""
    named = dict(module.named_parameters(remove_duplicate=False))
    asked = getattr(module, "all_tied_weights_keys", {})
    module.all_tied_weights_keys = {a: b for a, b in asked.items() if a in named and named[a] is named.get(b)}


def _cast(module: PreTrainedModel, dtype: torch.dtype) -> None:
    """As `module.to(dtype)`, but for what `from_pretrained` keeps in float32: RoPE's frequencies, and any it lists."""
    kept = {**module._get_dtype_plan(dtype), "inv_freq": torch.float32}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_floating_point():
            own = (kind for pattern, kind in kept.items() if re.search(pattern.replace("*", ".*"), name))
            tensor.data = tensor.data.to(next(own, dtype))
    module.config.dtype = dtype
