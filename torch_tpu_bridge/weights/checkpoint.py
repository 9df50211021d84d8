"""Streams the tensors of a checkpoint, in the forms that a module wants."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from ..errors import CheckpointError
from ..progress import counted
from .conversion import Conversion, Named
from .files import WeightFiles
from .quantization.cache_scales import is_activation_scale, is_cache_scale, read_cache_scales
from .quantization.formats import format_of
from .quantization.host import Encoding, HostQuantized
from .quantization.scheme import Quantization
from .quantization.unpack import bundles, unpack
from .source import Source

_RANGES = {"int": 127, "float": 448}


class Checkpoint:
    """Reads only the files' headers until asked for tensors, and then holds one at a time."""

    def __init__(self, source: Source, config: PreTrainedConfig | None = None) -> None:
        config = config or source.config()
        files = WeightFiles(source, config)
        self._format, self._files, self._read = format_of(config), files.homes, files.read
        self._bundles = bundles(self._files) if self._format else {}
        self.cache_scales = [*filter(is_cache_scale, self._files)]
        self._idle = [*filter(is_activation_scale, self._files)] if self._format else []
        others = {*self.cache_scales, *self._idle, *(key for parts in self._bundles.values() for key in parts.values())}
        self._plain = [key for key in self._files if key not in others]

    def quantization(self, asked: Quantization) -> Quantization:
        """With what the files say in place of what the config does."""
        if unused := self._idle + ([] if asked.cache else self.cache_scales):
            what = (
                "Activations are"
                if asked.cache or not self.cache_scales
                else "Without kv_cache_dtype, keys and values are"
            )
            warnings.warn(
                f"{what} not rounded as saved, so {len(unused)} scales like {unused[-1]} are unused.", stacklevel=2
            )
        ours, theirs = "int" if asked.cache == "int8" else "float", self._format and self._format.cache
        factor = _RANGES[theirs or ours] / _RANGES[ours]
        scales = read_cache_scales(self.cache_scales if asked.cache else (), self._read, factor)
        return replace(
            asked, saved=self._encodings if self._format and self._format.usual else None, cache_scales=scales
        )

    def _encodings(self, module: PreTrainedModel) -> dict[str, Encoding]:
        targets = Conversion(module).targets
        return {name: self._unpack(key, meta=True).encoding for key in self._bundles for name in targets(key)}

    def dtype(self) -> torch.dtype:
        tensors = map(self._read, self._plain)
        return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)

    def has_head(self) -> bool:
        """Whether a weight is saved under one of the usual names of a language model's head."""
        return any(key.endswith(("lm_head.weight", "embed_out.weight")) for key in self._files)

    def untie(self, module: PreTrainedModel) -> PreTrainedModel:
        """As Transformers does, keep apart weights that the config ties if they were saved with different values."""
        conversion = Conversion(module)
        keys = {conversion.match(key)[0]: key for key in self._plain}
        for target, source in list(module.all_tied_weights_keys.items()):
            if (
                target in keys
                and source in keys
                and not torch.equal(self._read(keys[target]), self._read(keys[source]))
            ):
                warnings.warn(
                    f"The config ties {target} to {source}, but they differ, so both are loaded.", stacklevel=2
                )
                del module.all_tied_weights_keys[target]
        return module

    def names(self, module: PreTrainedModel) -> set[str]:
        """Those that `stream` will give, found with no weight read."""
        targets = Conversion(module).targets
        return {name for key in (*self._plain, *self._bundles) for name in targets(key)}

    def stream(self, module: PreTrainedModel) -> Iterator[Named]:
        keys = sorted([*self._plain, *self._bundles], key=dot_natural_key)
        return Conversion(module)(
            (key, self._unpack(key) if key in self._bundles else self._read(key))
            for key in counted(keys, "Loading weights", "tensors")
        )

    def _unpack(self, key: str, meta: bool = False) -> HostQuantized:
        assert self._format
        parts = {role: self._read(part) for role, part in self._bundles[key].items()}
        parts |= {role: x.to("meta") for role, x in parts.items() if meta and role not in ("groups", "shape")}
        try:
            return unpack(self._format, parts)
        except (IndexError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"The weight {key} is not as {self._format.method} saves one: {error}.") from error
