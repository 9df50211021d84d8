"""Streams the tensors of a checkpoint, converted for the module that will hold them."""

import warnings
from collections.abc import Callable, Iterator, Set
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
from .stream import WeightStream

_LARGEST_CACHE_VALUE = {"int": 127, "float": 448}


class Checkpoint:
    """A model's saved weights, quantized or not.

    It reads only the files' headers until asked for tensors, and then holds one at a time. With `rename` it is a
    part of the files: the tensors that get a name from that, under those names.
    """

    def __init__(
        self, source: Source, config: PreTrainedConfig | None = None, rename: Callable[[str], str | None] = str
    ) -> None:
        config = config or source.config()
        files = WeightFiles(source, config)
        self._format = format_of(config)
        keys = {name: key for key in files.homes if (name := rename(key))}
        self._files = keys
        self._read = lambda name: files.read(keys[name])
        self._describe = lambda name: files.describe(keys[name])
        self._bundles = bundles(self._files) if self._format else {}
        self.cache_scales = [*filter(is_cache_scale, self._files)]
        self._activation_scales = [*filter(is_activation_scale, self._files)] if self._format else []
        bundled = (key for parts in self._bundles.values() for key in parts.values())
        others = {*self.cache_scales, *self._activation_scales, *bundled}
        self._plain = [key for key in self._files if key not in others]

    def quantization(self, asked: Quantization) -> Quantization:
        """Complete the `asked` scheme with the encodings and KV cache scales that the files hold."""
        unused_cache_scales = [] if asked.cache else self.cache_scales
        if unused := self._activation_scales + unused_cache_scales:
            what = "Without kv_cache_dtype, keys and values are" if unused_cache_scales else "Activations are"
            message = f"{what} not rounded as saved, so {len(unused)} scales like {unused[-1]} are unused."
            warnings.warn(message, stacklevel=2)
        # Scales that were chosen for one 8-bit type are stretched to the range of the one in use.
        cache_type = "int" if asked.cache == "int8" else "float"
        saved_type = (self._format and self._format.cache) or cache_type
        factor = _LARGEST_CACHE_VALUE[saved_type] / _LARGEST_CACHE_VALUE[cache_type]
        scales = read_cache_scales(self.cache_scales if asked.cache else (), self._read, factor)
        has_quantized_weights = self._format and self._format.usual
        return replace(asked, saved=self._encodings if has_quantized_weights else None, cache_scales=scales)

    def _encodings(self, module: PreTrainedModel) -> dict[str, Encoding]:
        """The encoding of each of the module's weights that is saved quantized."""
        targets = Conversion(module).targets
        return {name: self._unpack(key, meta=True).encoding for key in self._bundles for name in targets(key)}

    def dtype(self) -> torch.dtype:
        """The type of the first unquantized floating-point weight."""
        tensors = map(self._describe, self._plain)
        return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)

    def has_head(self) -> bool:
        """Whether a weight is saved under one of the usual names of a language model's head."""
        return any(key.endswith(("lm_head.weight", "embed_out.weight")) for key in self._files)

    def untie(self, module: PreTrainedModel) -> PreTrainedModel:
        """As Transformers does, keep apart weights that the config ties if they were saved with different values."""
        conversion = Conversion(module)
        keys = {conversion.match(key)[0]: key for key in self._plain}
        for target, source in list(module.all_tied_weights_keys.items()):
            if target not in keys or source not in keys:
                continue
            if not torch.equal(self._read(keys[target]), self._read(keys[source])):
                message = f"The config ties {target} to {source}, but they differ, so both are loaded."
                warnings.warn(message, stacklevel=2)
                del module.all_tied_weights_keys[target]
        return module

    def names(self, module: PreTrainedModel) -> set[str]:
        """The names that `stream` will give, found with no weight read."""
        targets = Conversion(module).targets
        return {name for key in (*self._plain, *self._bundles) for name in targets(key)}

    def stream(self, module: PreTrainedModel) -> WeightStream:
        """The weights, one at a time, under the module's names."""
        keys = sorted([*self._plain, *self._bundles], key=dot_natural_key)
        convert = Conversion(module)

        def saved(unwanted: Set[str]) -> Iterator[Named]:
            for key in counted(keys, "Loading weights", "tensors"):
                meta = bool(unwanted) and all(name in unwanted for name in convert.targets(key))
                if key in self._bundles:
                    yield key, self._unpack(key, meta)
                else:
                    yield key, self._describe(key) if meta else self._read(key)

        return WeightStream(lambda unwanted: convert(saved(unwanted)))

    def _unpack(self, key: str, meta: bool = False) -> HostQuantized:
        """Read a quantized weight. With `meta`, only its encoding and shapes are worked out."""
        assert self._format
        parts = {
            role: self._describe(part) if meta and role not in ("groups", "shape") else self._read(part)
            for role, part in self._bundles[key].items()
        }
        try:
            weight = unpack(self._format, parts)
        except (IndexError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"The weight {key} is not as {self._format.method} saves one: {error}.") from error
        return replace(weight, groups=weight.groups.to("meta")) if meta and weight.groups is not None else weight
