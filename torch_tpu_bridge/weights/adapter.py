"""Reads a LoRA adapter in PEFT's format, under the names of the model that it is for."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from ..errors import CheckpointError, InputError, UnsupportedError
from .conversion import Conversion, Named
from .quantization.host import HostQuantized
from .source import Source
from .stream import WeightStream, without_values

_FILES = "adapter_model.safetensors", "adapter_model.bin"
_LORA_KEY = re.compile(r"(.*)\.lora_(embedding_A|embedding_B|A|B|magnitude_vector)(?:\.weight)?")
_UNSUPPORTED_SETTINGS = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_qalora",
)
# The values of `init_lora_weights` that leave the base model's weights as they are.
_SUPPORTED_INITS = None, True, False, "gaussian", "eva", "orthogonal"
_TOO_LARGE = "numbers too large for bfloat16"


def _is_finite(tensor: Tensor) -> bool:
    """Whether it stays finite in bfloat16, as the parts into which a TPU splits even float32 for a matmul must.

    Adapters share their matmuls, where other adapters' tokens meet its A and B as zeros, and 0 * inf is NaN.
    """
    return bool(tensor.to(torch.bfloat16).isfinite().all())


def _unsupported_setting(config: dict[str, Any]) -> str | None:
    """The first key of an `adapter_config.json` that asks for more than LoRA or DoRA."""
    variants = [key for key in config if re.fullmatch("(arrow|use_bdlora).*", key)]
    for key in (*_UNSUPPORTED_SETTINGS, *variants):
        if config.get(key):
            return key
    if str(config.get("peft_type", "lora")).lower() != "lora":
        return "peft_type"
    if config.get("init_lora_weights") not in _SUPPORTED_INITS:
        return "init_lora_weights"
    return None


class LoRAWeights(NamedTuple):
    """The LoRA matrices of one weight: A, and B times the adapter's scaling.

    The weight's `[outputs, inputs]` gains `B @ A`. DoRA then scales each output to its `magnitude`. A `lookup` is
    an embedding. It and a Conv1D are `transposed`: they are held as `[inputs, outputs]`.
    """

    lora_a: Tensor
    lora_b: Tensor
    magnitude: Tensor | None
    lookup: bool
    transposed: bool

    def applied_to(self, weight: Tensor) -> Tensor:
        """The merged weight, in float32."""
        merged = (weight.T if self.transposed else weight).float() + self.lora_b @ self.lora_a
        if self.magnitude is not None:
            merged *= self.magnitude[:, None] / merged.norm(dim=1, keepdim=True)
        return merged.T.contiguous() if self.transposed else merged


class Adapter:
    """A LoRA adapter in a folder or on the hub.

    After `read`, `changes` has the LoRA matrices by the name of their weight, and `replacements` has the weights that
    the adapter saved in full.
    """

    def __init__(self, name: object) -> None:
        source = Source.at(name, None, False)
        self._source = source
        self.name = source.name
        if self.name.startswith(("/", ".")) and not Path(self.name).is_dir():
            raise CheckpointError(f"There is no adapter folder at {self.name}.")
        config_file = source.find("adapter_config.json")
        self._file = next(filter(None, map(source.find, _FILES)), None)
        if not (config_file and self._file):
            needs = f"{self.name} is no PEFT adapter: it needs adapter_config.json and {_FILES[0]}."
            raise CheckpointError(source.hub_status.fault or needs)
        with source.reading("the adapter's config", "adapter_config.json"):
            self._config = dict(json.loads(Path(config_file).read_bytes()))
        if key := _unsupported_setting(self._config):
            raise UnsupportedError(f"The adapter {self.name} has {key}={self._config[key]!r}, which is not supported.")
        self.changes: dict[str, LoRAWeights] = {}
        self.replacements: dict[str, Tensor] = {}

    def read(self, module: Any) -> "Adapter":
        """Read the adapter's tensors, and raise unless every one has a place in `module`."""
        with self._source.reading("the adapter's weights", *_FILES):
            saved = load_state_dict(str(self._file), weights_only=True)
        conversion = Conversion(module)
        wanted = module.state_dict()
        by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)

        def find(key: str) -> str:
            name, pattern = conversion.match(key)
            if pattern:
                raise UnsupportedError(f"The adapter {self.name} changes {key}, which the model holds in another form.")
            if name not in wanted:
                raise self._wrong_model(f"this one has no {key}")
            return name

        for key, tensor in saved.items():
            if not _is_finite(tensor):
                raise CheckpointError(f"In the adapter {self.name}, {key} holds NaN or infinity, or {_TOO_LARGE}.")
            key = key.removeprefix("base_model.model.")
            if match := _LORA_KEY.fullmatch(key):
                path, role = match.groups()
                by_layer[path][role] = tensor.to(torch.float32, copy=True)
            elif ".lora_" in key:
                raise UnsupportedError(f"The adapter {self.name} has {key}, which is not supported.")
            else:
                name = find(key.replace(".base_layer.", "."))
                if tensor.shape != wanted[name].shape:
                    raise self._wrong_model(f"its {key} is {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}")
                self.replacements[name] = tensor
        for path, parts in by_layer.items():
            name = find(f"{path}.weight")
            owner = module.get_submodule(name.rpartition(".")[0])
            self.changes[name] = self._lora_weights(path, parts, owner)
        if not self.changes:
            raise CheckpointError(f"The adapter {self.name} holds no LoRA weights.")
        return self

    def untie(self, module: PreTrainedModel) -> PreTrainedModel:
        """Read the adapter, and untie each weight that it changes, since the one tied to it must not change."""
        self.read(module)
        ties = module.all_tied_weights_keys
        self._untied: dict[str, str] = {}
        for target, source in list(ties.items()):
            if {target, source} & {*self.changes, *self.replacements}:
                self._untied[target] = ties.pop(target)
        return module

    def merged(self, weights: Iterable[Named]) -> WeightStream:
        """A checkpoint's weights for a module that went through `untie`, with the adapter added to them."""
        untied_pairs = [{*pair} for pair in self._untied.items()]

        def read(unwanted: Set[str]) -> Iterator[Named]:
            for saved_name, saved_weight in without_values(weights, unwanted - set().union(*untied_pairs)):
                # A tied weight is saved once, and now goes to both names.
                names = {saved_name}.union(*(pair for pair in untied_pairs if saved_name in pair))
                for name in sorted(names):
                    weight = self.replacements.get(name, saved_weight)
                    is_changed = name in self.changes and name not in unwanted
                    yield name, self._merge(name, weight) if is_changed else weight

        return WeightStream(read)

    def _merge(self, name: str, weight: Tensor | HostQuantized) -> Tensor:
        if not isinstance(weight, Tensor):
            raise UnsupportedError("An adapter cannot be merged into a quantized checkpoint. vLLM can serve it.")
        merged = self.changes[name].applied_to(weight)
        if not _is_finite(merged) and _is_finite(weight):
            raise CheckpointError(f"Adding the adapter {self.name} to {name} gives NaN or infinity, or {_TOO_LARGE}.")
        return merged

    def _lora_weights(self, path: str, parts: dict[str, Tensor], owner: Any) -> LoRAWeights:
        """Check one layer's A and B against the `owner` of its weight, and fold the scaling into B."""
        lookup = "embedding_A" in parts
        lora_a = parts.get("embedding_A" if lookup else "A")
        lora_b = parts.get("embedding_B" if lookup else "B")
        if lora_a is None or lora_b is None or (lora_a.ndim, lora_b.ndim) != (2, 2) or len(lora_a) != lora_b.shape[1]:
            raise CheckpointError(f"In the adapter {self.name}, {path} does not have two matrices of one rank.")
        rank, inputs = lora_a.shape
        outputs = len(lora_b)
        transposed = lookup or isinstance(owner, Conv1D)
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        if shape != owner.weight.shape:
            raise self._wrong_model(f"its {path} is {shape}, not {tuple(owner.weight.shape)}")
        with self._source.reading("the adapter's config"):
            alpha = self._alpha(path)
            scaling = alpha / rank ** (0.5 if self._config.get("use_rslora") else 1)
        lora_b = lora_b * scaling
        if not _is_finite(lora_b):
            raise CheckpointError(f"In the adapter {self.name}, {path} overflows once scaled by lora_alpha={alpha}.")
        return LoRAWeights(lora_a, lora_b, parts.get("magnitude_vector"), lookup, transposed)

    def _alpha(self, path: str) -> float:
        """A layer's `lora_alpha`: that of the first entry of `alpha_pattern` that fits it, or else the adapter's."""
        patterns = self._config.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha = next(matching, self._config.get("lora_alpha", 8))
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise CheckpointError(f"In the adapter {self.name}, lora_alpha is {alpha!r}, not a finite number.")
        return alpha

    def _wrong_model(self, evidence: str) -> InputError:
        base = self._config.get("base_model_name_or_path")
        which = f" ({base})" if base else ""
        return InputError(f"The adapter {self.name} is for another model{which}: {evidence}.")
