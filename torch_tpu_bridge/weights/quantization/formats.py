"""Parses a checkpoint's `quantization_config`. Any method that needs more than scales and zero points is refused."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from ...errors import CheckpointError, UnsupportedError
from .host import Encoding

FP8 = Encoding("float8_e4m3fn")
MXFP4 = Encoding("float4_e2m1fn", 32, scale_dtype="float8_e8m0fnu")
NVFP4 = Encoding("float4_e2m1fn", 16, scale_dtype="float8_e4m3fn", output_scales=True)
_SKIP_LISTS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_FP8_TYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_EXPERT_TYPES = {None: None, "fp8": None, "fp4": MXFP4}
_MODELOPT_ALGORITHMS = {
    None: None,
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": FP8._replace(group=128),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_COMPRESSED_FORMATS = None, "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"
_COMPRESSED_NVFP4 = "nvfp4-pack-quantized"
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
    """The quantization format that a checkpoint declares.

    The saved tensors say how each weight is held. `usual` and `skipped` stand in where there is only a config.
    `experts` is the encoding of the routed experts, if it is not the usual one.

    `spans` are the sizes that groups and blocks may have, and `bits` the widths of packed integers. `cache` is the
    type, "int" or "float", for which any scales of keys and values were chosen. `zero_offset` is added to each saved
    zero point.
    """

    method: str
    usual: Encoding | None
    spans: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()
    skipped: tuple[str, ...] = ()
    cache: str | None = None
    zero_offset: int = 0
    experts: Encoding | None = None


def quantization_settings(config: PreTrainedConfig) -> Any:
    """The raw `quantization_config` or `compression_config` of a config or of its text config, or None."""
    for holder in config, config.get_text_config():
        for name in "quantization_config", "compression_config":
            if settings := getattr(holder, name, None):
                return settings
    return None


def format_of(config: PreTrainedConfig) -> Format | None:
    """The checkpoint's format, or None if it is not quantized. One that is not supported raises."""
    given = quantization_settings(config)
    if not given:
        return None
    try:
        settings = dict(given)
        inner = settings.get("quantization")
        if isinstance(inner, dict):  # as in hf_quant_config.json
            settings |= inner
        if "quant_algo" in settings and not settings.get("quant_method"):
            settings["quant_method"] = "modelopt"
        method = method_of(settings.get("quant_method"))
        if method not in _READERS:
            named = settings.get("quant_method") or f"one with {', '.join(settings)}"
            raise UnsupportedError(f"The checkpoint's quantization, {named}, is not among {', '.join(_READERS)}.")
        settings.setdefault("expert_dtype", getattr(config, "expert_dtype", None))  # DeepSeek-V4 has it at the top
        skipped = tuple(name for key in _SKIP_LISTS for name in settings.get(key) or ())
        form = _READERS[method](settings)._replace(method=method, skipped=skipped)
        if form.usual:  # quantizers save integers' scales in the model's dtype
            form = form._replace(usual=with_scale_dtype(form.usual, config.dtype))
        return form
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The quantization_config cannot be read: {error!r}.") from error


def method_of(name: object) -> str:
    """The canonical name of a quantization method."""
    text = str(name)
    if re.fullmatch(r"\w+_v\d+_fp8", text):  # vLLM puts a family's name before "_fp8", for kernels of its own
        return "fp8"
    return _ALIASES.get(text, text.lower())


def with_scale_dtype(encoding: Encoding, saved: object) -> Encoding:
    """The encoding, with 16-bit scales if its groups of integers were `saved` so. Others are too few to matter."""
    name = str(saved).removeprefix("torch.")
    is_narrow = encoding.group and encoding.dtype.startswith("int") and name in ("bfloat16", "float16")
    return encoding._replace(scale_dtype=name) if is_narrow else encoding


def integers(bits: int) -> str:
    """The integer type that holds values of this width."""
    return "int4" if bits <= 4 else "int8"


def _require[T](method: str, what: str, value: T, *known: object) -> T:
    """Return `value` if it is among the `known` ones, and otherwise raise."""
    if value not in known:
        raise _unsupported(method, what, value)
    return value


def _unsupported(method: str, what: str, value: object) -> UnsupportedError:
    return UnsupportedError(f"The checkpoint's quantization, {method} with {what} {value!r}, is not supported.")


def _fp8(settings: Mapping[str, Any]) -> Format:
    spelled = str(settings.get("fmt") or "e4m3").lower()
    bare = re.sub(r"^(torch\.)?(float8|fp8)_?|fn$", "", spelled)
    _require("fp8", "the format", bare if bare in _FP8_TYPES else spelled, *_FP8_TYPES)
    block = tuple(settings.get("weight_block_size") or ())
    experts = _EXPERT_TYPES[_require("fp8", "expert_dtype", settings["expert_dtype"], *_EXPERT_TYPES)]
    return Format("", Encoding(_FP8_TYPES[bare], block[1] if block else None), block, cache="float", experts=experts)


def _modelopt(settings: Mapping[str, Any]) -> Format:
    """ModelOpt's format. With no algorithm, only the KV cache has scales."""
    algorithm = settings.get("quant_algo") and str(settings["quant_algo"]).upper()
    usual = _MODELOPT_ALGORITHMS[_require("modelopt", "the algorithm", algorithm, *_MODELOPT_ALGORITHMS)]
    _require("modelopt", "smoothed inputs", settings.get("pre_quant_scale") or False, False)
    if usual == NVFP4:
        usual = NVFP4._replace(group=settings.get("group_size") or NVFP4.group)
    return Format("", usual, (usual.group,) if usual and usual.group else (), cache="float")


def _awq(settings: Mapping[str, Any]) -> Format:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _require("awq", "the layout", layout, "gemm")
    if settings.get("backend") == "llm-awq":
        raise _unsupported("awq", "the back end", settings["backend"])
    bits = _require("awq", "bits", settings.get("bits", settings.get("w_bit", 4)), 4)
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    return _grouped_format(bits, group_size, shuffled=False)


def _gptq(settings: Mapping[str, Any]) -> Format:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    _require("gptq", "the layout", "marlin" if settings.get("is_marlin_format") else layout, "gptq", "gptq_v2")
    _require("gptq", "words of", settings.get("pack_dtype", "int32"), "int32")
    for feature in "adapter", "rotation":
        _require("gptq", f"the {feature}", settings.get(feature) or None, None)
    bits = _require("gptq", "bits", settings["bits"], 2, 3, 4, 8)
    form = _grouped_format(bits, settings.get("group_size", 128), shuffled=bool(settings.get("desc_act")))
    widths = bits, 2, 3, 4, 8  # layers may have their own
    return form._replace(bits=widths, zero_offset=int(layout == "gptq"))


def _grouped_format(bits: int, group_size: int, shuffled: bool) -> Format:
    """Packed integers with zero points. A `group_size` that is not positive means one scale for each output."""
    if group_size > 0:
        return Format("", Encoding(integers(bits), group_size, zeros=True, shuffled=shuffled), (group_size,), (bits,))
    return Format("", Encoding(integers(bits), zeros=True), bits=(bits,))


def _compressed_tensors(settings: Mapping[str, Any]) -> Format:
    def require[T](what: str, value: T, *known: object) -> T:
        return _require("compressed-tensors", what, value, *known)

    sparsity = settings.get("sparsity_config") or {}
    require("the sparse format", sparsity.get("format"), None, "dense")
    transforms = settings.get("transform_config") or {}
    require("the transforms", [*transforms.get("config_groups", ())], [])
    encodings: list[Encoding] = []
    spans: list[int] = []
    widths: list[int] = []
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        layout = group.get("format") or settings.get("format")
        if require("the format", layout, *_COMPRESSED_FORMATS, _COMPRESSED_NVFP4) == _COMPRESSED_NVFP4:
            encodings.append(NVFP4)
            spans.append(require("NVFP4 in groups of", weights.get("group_size"), NVFP4.group))
            continue
        require("the strategy", weights.get("strategy"), None, "tensor", "channel", "group", "block")
        floating = weights.get("type") == "float"
        known_widths = [8] if floating else range(2, 9)
        bits = require("bits", weights.get("num_bits", 8), *known_widths)
        block = weights.get("block_structure") or [weights.get("group_size") or 0]
        sizes = [size for size in block if size > 0]
        encoding = Encoding(
            dtype=FP8.dtype if floating else integers(bits),
            group=sizes[-1] if sizes else None,
            zeros=not weights.get("symmetric", True),
            shuffled=weights.get("actorder") in (True, "group"),
        )
        encodings.append(encoding)
        spans += sizes
        widths.append(bits)
    cache = settings.get("kv_cache_scheme") or {}
    require("a cache that is symmetric", cache.get("symmetric", True), True)
    usual = encodings[0] if encodings else None
    return Format("", usual, tuple(spans), tuple(widths), cache=cache.get("type"))


# Each leaves `method` empty, for `format_of` to fill in.
_READERS: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Format("", MXFP4),
}
