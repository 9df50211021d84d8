"""What a checkpoint's `quantization_config` declares. Whatever would need more than scales and zeros is refused."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from ...errors import CheckpointError, UnsupportedError
from .host import Encoding

FP8, MXFP4 = Encoding("float8_e4m3fn"), Encoding("float4_e2m1fn", 32, scale_dtype="bfloat16")
NVFP4 = Encoding("float4_e2m1fn", 16)
_SKIP_LISTS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_FP8_TYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_MODELOPT = {None: None, "FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
_COMPRESSED = None, "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"
# vLLM's names for the kernels that it would run a checkpoint with.
_ALIASES = {
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "auto_gptq": "gptq",
    "compressed_tensors": "compressed-tensors",
    "gptq_marlin": "gptq",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
}


class Format(NamedTuple):
    """The saved tensors say how each weight is held. `usual` and `skipped` stand in where there is only a config.

    `spans` are the sizes that groups and blocks may have, and `bits` the widths of packed integers. `cache` is the
    type, "int" or "float", for which any scales of keys and values were chosen.
    """

    method: str
    usual: Encoding | None
    spans: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()
    skipped: tuple[str, ...] = ()
    cache: str | None = None
    zero_offset: int = 0


def quantization_settings(config: PreTrainedConfig) -> Any:
    places = ((c, key) for c in (config, config.get_text_config()) for key in ("quantization", "compression"))
    return next(filter(None, (getattr(c, f"{key}_config", None) for c, key in places)), None)


def format_of(config: PreTrainedConfig) -> Format | None:
    if not (given := quantization_settings(config)):
        return None
    try:
        settings = dict(given)
        if isinstance(inner := settings.get("quantization"), dict):  # as in hf_quant_config.json
            settings |= inner
        if "quant_algo" in settings and not settings.get("quant_method"):
            settings["quant_method"] = "modelopt"
        if (method := method_of(settings.get("quant_method"))) not in _READERS:
            named = settings.get("quant_method") or f"one with {', '.join(settings)}"
            raise UnsupportedError(f"The checkpoint's quantization, {named}, is not among {', '.join(_READERS)}.")
        skipped = tuple(name for key in _SKIP_LISTS for name in settings.get(key) or ())
        return _READERS[method](settings)._replace(method=method, skipped=skipped)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The quantization_config cannot be read: {error!r}.") from error


def method_of(name: Any) -> str:
    """vLLM also puts a family's name before "_fp8", for kernels of its own."""
    return "fp8" if re.fullmatch(r"\w+_v\d+_fp8", str(name)) else _ALIASES.get(str(name), str(name).lower())


def integers(bits: int) -> str:
    return "int4" if bits <= 4 else "int8"


def _allow(method: str, what: str, value: Any, *known: Any) -> Any:
    if value not in known:
        raise UnsupportedError(f"The checkpoint's quantization, {method} with {what} {value!r}, is not supported.")
    return value


def _fp8(settings: Mapping[str, Any]) -> Format:
    spelled = str(settings.get("fmt") or "e4m3").lower()
    bare = re.sub(r"^(torch\.)?(float8|fp8)_?|fn$", "", spelled)
    _allow("fp8", "the format", bare if bare in _FP8_TYPES else spelled, *_FP8_TYPES)
    block = tuple(settings.get("weight_block_size") or ())
    return Format("", Encoding(_FP8_TYPES[bare], block[1] if block else None), block, cache="float")


def _modelopt(settings: Mapping[str, Any]) -> Format:
    """With no algorithm, only the KV cache has scales."""
    algorithm = settings.get("quant_algo") and str(settings["quant_algo"]).upper()
    usual = _MODELOPT[_allow("modelopt", "the algorithm", algorithm, *_MODELOPT)]
    _allow("modelopt", "smoothed inputs", settings.get("pre_quant_scale") or False, False)
    if usual == NVFP4:
        usual = NVFP4._replace(group=settings.get("group_size") or NVFP4.group)
    return Format("", usual, (usual.group,) if usual and usual.group else (), cache="float")


def _awq(settings: Mapping[str, Any]) -> Format:
    _allow("awq", "the layout", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm")
    _allow("awq", "the back end", settings.get("backend") if settings.get("backend") == "llm-awq" else None, None)
    bits = _allow("awq", "bits", settings.get("bits", settings.get("w_bit", 4)), 4)
    return _by_groups(bits, settings.get("group_size", settings.get("q_group_size", 128)), False)


def _gptq(settings: Mapping[str, Any]) -> Format:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    _allow("gptq", "the layout", "marlin" if settings.get("is_marlin_format") else layout, "gptq", "gptq_v2")
    _allow("gptq", "words of", settings.get("pack_dtype", "int32"), "int32")
    for extra in "adapter", "rotation":
        _allow("gptq", f"the {extra}", settings.get(extra) or None, None)
    bits = _allow("gptq", "bits", settings["bits"], 2, 3, 4, 8)
    found = _by_groups(bits, settings.get("group_size", 128), bool(settings.get("desc_act")))
    return found._replace(bits=(bits, 2, 3, 4, 8), zero_offset=int(layout == "gptq"))  # layers may have their own


def _by_groups(bits: int, size: int, shuffled: bool) -> Format:
    group = size if size > 0 else None
    return Format("", Encoding(integers(bits), group, True, shuffled and size > 0), (size,) if group else (), (bits,))


def _compressed_tensors(settings: Mapping[str, Any]) -> Format:
    def allow(what: str, value: Any, *known: Any) -> Any:
        return _allow("compressed-tensors", what, value, *known)

    allow("the sparse format", (settings.get("sparsity_config") or {}).get("format"), None, "dense")
    allow("the transforms", [*(settings.get("transform_config") or {}).get("config_groups", ())], [])
    encodings, spans, bits = [], [], []
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            allow("the format", group.get("format") or settings.get("format"), *_COMPRESSED)
            allow("the strategy", weights.get("strategy"), None, "tensor", "channel", "group", "block")
            floating = weights.get("type") == "float"
            bits.append(allow("bits", weights.get("num_bits", 8), *([8] if floating else range(2, 9))))
            sizes = [size for size in weights.get("block_structure") or [weights.get("group_size") or 0] if size > 0]
            spans += sizes
            dtype, shuffled = FP8.dtype if floating else integers(bits[-1]), weights.get("actorder") in (True, "group")
            encodings.append(
                Encoding(dtype, sizes[-1] if sizes else None, not weights.get("symmetric", True), shuffled)
            )
    cache = settings.get("kv_cache_scheme") or {}
    allow("a cache that is symmetric", cache.get("symmetric", True), True)
    return Format("", next(iter(encodings), None), tuple(spans), tuple(bits), cache=cache.get("type"))


_READERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Format("", MXFP4),
}
