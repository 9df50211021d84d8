"""Reads a LoRA adapter in PEFT's format, under the names of the model that it is for."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from ..errors import CheckpointError, InputError, UnsupportedError
from .conversion import Conversion, Named
from .source import Source

_FILES = "adapter_model.safetensors", "adapter_model.bin"
_PART = re.compile(r"(.*)\.lora_(embedding_A|embedding_B|A|B|magnitude_vector)(?:\.weight)?")
_NOT_APPLIED = "alora_invocation_tokens layer_replication target_parameters trainable_token_indices use_qalora"
_KEEP_THE_BASE = None, True, False, "gaussian", "eva", "orthogonal"  # other ways to start change the model's weights
_TOO_LARGE = "numbers too large for bfloat16"


def _is_finite(tensor: Tensor) -> bool:
    """Whether it stays finite in bfloat16, as the parts into which a TPU splits even float32 for a matmul must.

    Adapters share their matmuls, where the others' tokens meet a factor as zeros, and 0 * inf is NaN.
    """
    return bool(tensor.to(torch.bfloat16).isfinite().all())


class LoRAWeights(NamedTuple):
    """A weight's `[outputs, inputs]` gains `up @ down`. DoRA then scales each output to its `magnitude`.

    A `lookup` is an embedding. It and a Conv1D are `transposed`: they are held as `[inputs, outputs]`.
    """

    down: Tensor
    up: Tensor
    magnitude: Tensor | None
    lookup: bool
    transposed: bool

    def applied_to(self, weight: Tensor) -> Tensor:
        merged = (weight.T if self.transposed else weight).float() + self.up @ self.down
        if self.magnitude is not None:
            merged *= self.magnitude[:, None] / merged.norm(dim=1, keepdim=True)
        return merged.T.contiguous() if self.transposed else merged


class Adapter:
    """`changes` are by the names of weights, and `replacements` are the weights that it saved whole."""

    def __init__(self, name: Any) -> None:
        self._source = source = Source.at(name, None, False)
        self.name = source.name
        if self.name.startswith(("/", ".")) and not Path(self.name).is_dir():
            raise CheckpointError(f"There is no adapter folder at {self.name}.")
        config, self._file = source.find("adapter_config.json"), next(filter(None, map(source.find, _FILES)), None)
        if not (config and self._file):
            needs = f"{self.name} is no PEFT adapter: it needs adapter_config.json and {_FILES[0]}."
            raise CheckpointError(source.standing.fault or needs)
        with source.reading("the adapter's config", "adapter_config.json"):
            self._config = settings = dict(json.loads(Path(config).read_bytes()))
        refused = [key for key in _NOT_APPLIED.split() if settings.get(key)]
        refused += [key for key, value in settings.items() if value and re.fullmatch("(arrow|use_bdlora).*", key)]
        refused += ["peft_type"] * (str(settings.get("peft_type", "lora")).lower() != "lora")
        refused += ["init_lora_weights"] * (settings.get("init_lora_weights") not in _KEEP_THE_BASE)
        for key in refused:
            raise UnsupportedError(f"The adapter {self.name} has {key}={settings[key]!r}, which is not supported.")
        self.changes: dict[str, LoRAWeights] = {}
        self.replacements: dict[str, Tensor] = {}

    def read(self, module: Any) -> "Adapter":
        """Raise unless every tensor has a place in `module`."""
        with self._source.reading("the adapter's weights", *_FILES):
            saved = load_state_dict(str(self._file), weights_only=True)
        conversion, wanted, groups = Conversion(module), module.state_dict(), defaultdict[str, Any](dict)

        def find(key: str) -> str:
            name, pattern = conversion.match(key)
            if pattern:
                raise UnsupportedError(f"The adapter {self.name} changes {key}, which the model holds in another form.")
            if name not in wanted:
                raise self._foreign(f"this one has no {key}")
            return name

        for key, tensor in saved.items():
            if not _is_finite(tensor):
                raise CheckpointError(f"In the adapter {self.name}, {key} holds NaN or infinity, or {_TOO_LARGE}.")
            if part := _PART.fullmatch(key := key.removeprefix("base_model.model.")):
                groups[part[1]][part[2]] = tensor.to(torch.float32, copy=True)
            elif ".lora_" in key:
                raise UnsupportedError(f"The adapter {self.name} has {key}, which is not supported.")
            elif tensor.shape != wanted[name := find(key.replace(".base_layer.", "."))].shape:
                raise self._foreign(f"its {key} is {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}")
            else:
                self.replacements[name] = tensor
        for path, parts in groups.items():
            name = find(f"{path}.weight")
            self.changes[name] = self._change(path, parts, module.get_submodule(name.rpartition(".")[0]))
        if not self.changes:
            raise CheckpointError(f"The adapter {self.name} holds no LoRA weights.")
        return self

    def untie(self, module: Any) -> Any:
        """An adapter changes a weight, and not another that is tied to it."""
        self.read(module)
        ties, self._copies = module.all_tied_weights_keys, {}
        for target, source in list(ties.items()):
            if {target, source} & {*self.changes, *self.replacements}:
                self._copies[target] = ties.pop(target)
        return module

    def merged(self, weights: Iterable[Named]) -> Iterator[Named]:
        """A checkpoint's weights for a module that went through `untie`, with the adapter added to them."""
        twins = [{*pair} for pair in self._copies.items()]
        for saved, weight in weights:
            for name in {saved}.union(*(pair for pair in twins if saved in pair)):
                own = self.replacements.get(name, weight)
                if name in self.changes and not isinstance(own, Tensor):
                    raise UnsupportedError(
                        "An adapter cannot be merged into a quantized checkpoint. vLLM can serve it."
                    )
                yield name, self._merge(name, own) if name in self.changes else own  # type: ignore[arg-type]

    def _merge(self, name: str, weight: Tensor) -> Tensor:
        merged = self.changes[name].applied_to(weight)
        if not _is_finite(merged) and _is_finite(weight):
            raise CheckpointError(f"Adding the adapter {self.name} to {name} gives NaN or infinity, or {_TOO_LARGE}.")
        return merged

    def _change(self, path: str, parts: dict[str, Tensor], owner: Any) -> LoRAWeights:
        lookup = "embedding_A" in parts
        down, up = (parts.get(f"embedding_{key}" if lookup else key) for key in "AB")
        if down is None or up is None or (down.ndim, up.ndim) != (2, 2) or len(down) != up.shape[1]:
            raise CheckpointError(f"In the adapter {self.name}, {path} does not have two matrices of one rank.")
        shape, transposed = (len(up), down.shape[1]), lookup or isinstance(owner, Conv1D)
        if (shape := shape[::-1] if transposed else shape) != owner.weight.shape:
            raise self._foreign(f"its {path} is {shape}, not {tuple(owner.weight.shape)}")
        with self._source.reading("the adapter's config"):
            patterns = (self._config.get("alpha_pattern") or {}).items()
            alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", path))
            alpha = next(alphas, self._config.get("lora_alpha", 8))
            if type(alpha) not in (int, float) or not math.isfinite(alpha):
                raise CheckpointError(f"In the adapter {self.name}, lora_alpha is {alpha!r}, not a finite number.")
            scale = alpha / len(down) ** (0.5 if self._config.get("use_rslora") else 1)
        if not _is_finite(up := up * scale):
            raise CheckpointError(f"In the adapter {self.name}, {path} overflows once scaled by lora_alpha={alpha}.")
        return LoRAWeights(down, up, parts.get("magnitude_vector"), lookup, transposed)

    def _foreign(self, sign: str) -> InputError:
        base = self._config.get("base_model_name_or_path")
        return InputError(f"The adapter {self.name} is for another model{f' ({base})' if base else ''}: {sign}.")
