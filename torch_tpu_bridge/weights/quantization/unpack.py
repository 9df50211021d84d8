"""Groups the saved tensors of each quantized weight, and unpacks their layouts. No value is rounded again."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .formats import MXFP4, NVFP4, Format, integers, with_scale_dtype
from .host import Encoding, HostQuantized

# By the ending of a weight's own name: the endings that the key of each of its parts may have in place of that.
# A weight is recognized by its first part.
_ENDINGS = (
    (".weight", {"values": [".qweight"], "scales": [".scales"], "zeros": [".qzeros"], "groups": [".g_idx"]}),
    (".weight", {"scales": [".scale"], "values": [".weight"]}),
    ("", {"transposed_scales": ["_weight_scale"], "values": [""], "tensor_scale": ["_weight_scale_2"]}),
    (
        "",
        {
            "scales": ["_scale", "_scale_inv", "_scales"],
            "values": ["", "_packed", "_blocks"],
            "tensor_scale": ["_scale_2"],
            "tensor_divisor": ["_global_scale"],
            "zeros": ["_zero_point"],
            "groups": ["_g_idx"],
            "shape": ["_shape"],
        },
    ),
)
_AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7  # where in its word each of eight neighbouring outputs lies


def bundles(keys: Collection[str]) -> dict[str, dict[str, str]]:
    """For the name that each quantized weight would have been saved under, the keys of its parts."""
    by_weight = {}
    for ending, roles in _ENDINGS:
        markers = next(iter(roles.values()))
        stems = dict.fromkeys(key.removesuffix(marker) for key in keys for marker in markers if key.endswith(marker))
        for stem in stems:
            parts = {role: stem + end for role, ends in roles.items() for end in ends if stem + end in keys}
            if "values" in parts:
                by_weight[stem + ending] = parts
    return by_weight


def unpack(form: Format, parts: Mapping[str, Tensor]) -> HostQuantized:
    """Decode the saved parts of one weight.

    All but the `groups` and the `shape` may be on the meta device. Parts that do not fit raise a `ValueError`.
    """
    if "transposed_scales" in parts:
        return _unpack_fused_experts(form, parts)
    required = {"scales", "zeros"} if form.method in ("awq", "gptq") else {"scales"}
    if missing := required - parts.keys():
        raise ValueError(f"it has no {' or '.join(missing)}")
    values = parts["values"]
    scales = parts["scales"]
    zeros = parts.get("zeros")
    if scales.dtype == torch.uint8:  # a biased exponent
        scales = scales.view(torch.float8_e8m0fnu)
    if form.method == "mxfp4":
        return _unpack_mxfp4(values.flatten(-2), scales)
    if form.experts == MXFP4 and values.dtype == torch.int8:
        return _unpack_mxfp4(values.view(torch.uint8), scales)
    if form.method == "modelopt" and scales.ndim == values.ndim + 2:  # blocks are `[rows, 1, columns, 1]`
        scales = scales.squeeze((-3, -1))
    if form.method in ("modelopt", "compressed-tensors") and values.dtype == torch.uint8:
        return _unpack_nvfp4(form, values, scales, parts)
    if form.method in ("awq", "gptq"):
        assert zeros is not None
        return _unpack_awq_or_gptq(form, values, scales, zeros, parts.get("groups"))
    if values.dtype == torch.int32 and "shape" in parts:
        *_, outputs, inputs = parts["shape"].tolist()
        bits = _bit_width(form, values, inputs)
        values = _signed(_unpack_bits(values, bits, inputs), bits)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _signed(_unpack_bits(zeros.mT, bits, outputs), bits).mT
        return _assemble(form, integers(bits), values, scales, zeros, parts.get("groups"))
    dtype = str(values.dtype).removeprefix("torch.")
    is_declared_integer = dtype == "int8" and bool(form.bits)
    if not (dtype in ("float8_e4m3fn", "float8_e5m2") or is_declared_integer):
        raise ValueError(f"it has scales, and {dtype} is not a type that {form.method} gives them")
    zeros = zeros if dtype == "int8" else None  # a float's are saved, but can only be 0
    return _assemble(form, dtype, values.view(torch.int8), scales, zeros, parts.get("groups"))


def _unpack_fused_experts(form: Format, parts: Mapping[str, Tensor]) -> HostQuantized:
    """Unpack a stack of experts.

    ModelOpt saves Llama 4's experts as their module has them, `[experts, in, out]`. They may all share a scale.
    """
    experts = len(parts["values"])
    by_output = {
        role.removeprefix("transposed_"): part.mT.contiguous() if part.ndim == 3 else part.flatten().expand(experts)
        for role, part in parts.items()
    }
    return unpack(form, by_output).swapped()


def _unpack_mxfp4(values: Tensor, scales: Tensor) -> HostQuantized:
    """Unpack MXFP4, which saves `[out, in]`, two values to a byte, with a power of two for each 32 inputs."""
    codes = _unpack_bits(values, 4, 2 * values.shape[-1], torch.uint8)
    if scales.dtype != torch.float8_e8m0fnu or scales.shape != (*codes.shape[:-1], codes.shape[-1] / 32):
        raise ValueError(f"{scales.dtype} of shape {tuple(scales.shape)} is not an E8M0 scale for each 32 fp4 values")
    return HostQuantized(MXFP4, codes, scales.float(), by_output=True)


def _unpack_nvfp4(form: Format, values: Tensor, scales: Tensor, parts: Mapping[str, Tensor]) -> HostQuantized:
    """Unpack NVFP4, whose fp8 scales have a global scale. ModelOpt saves that, and compressed-tensors its reciprocal.

    It is repeated for each output, since the matrices that are joined into one weight each have their own.
    """
    is_modelopt = form.method == "modelopt"
    saved = parts.get("tensor_scale" if is_modelopt else "tensor_divisor")
    if saved is None:
        raise ValueError(f"it has no {'weight_scale_2' if is_modelopt else 'weight_global_scale'}")
    if scales.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its scales are {scales.dtype}, and NVFP4's are float8_e4m3fn")
    codes = _unpack_bits(values, 4, 2 * values.shape[-1], torch.uint8)
    weight = _assemble(form, NVFP4.dtype, codes, scales)
    factor = (saved.float() if is_modelopt else 1 / saved.float()).reshape(*values.shape[:-2], 1, 1)
    encoding = NVFP4._replace(group=weight.encoding.group)
    return replace(weight, encoding=encoding, output_scales=factor.expand(*values.shape[:-1], 1))


def _unpack_awq_or_gptq(
    form: Format, values: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None
) -> HostQuantized:
    """Unpack AWQ or GPTQ, which save `[in, out]`. AWQ packs the outputs, interleaved, and GPTQ packs the inputs."""
    outputs = scales.shape[1]
    bits = _bit_width(form, zeros, outputs)
    zeros = (_unpack_bits(zeros, bits, outputs) + form.zero_offset) & (2**bits - 1)
    if form.method == "awq":
        values = _deinterleaved(_unpack_bits(values, bits, outputs))
        zeros = _deinterleaved(zeros)
    else:
        values = _unpack_bits(values.mT, bits, len(values) * 32 // bits).mT
    weight = _assemble(form, integers(bits), _signed(values, bits).mT, scales.mT, _signed(zeros, bits).mT, groups)
    return replace(weight, by_output=True)


def _deinterleaved(fields: Tensor) -> Tensor:
    """Undo AWQ's order within each word."""
    return fields.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)


def _assemble(
    form: Format, dtype: str, values: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None
) -> HostQuantized:
    """Check that unpacked parts fit together. A per-tensor or per-block scale is repeated for each of its outputs."""
    *stack, outputs, inputs = values.shape

    def for_each_output(part: Tensor) -> Tensor:
        part = part.reshape(*stack, -1, 1) if part.ndim < values.ndim else part
        if part.shape[:-2] != values.shape[:-2]:
            raise ValueError(f"scales of shape {tuple(part.shape)} do not fit values of shape {tuple(values.shape)}")
        return part.repeat_interleave(_block_size(form, outputs, part.shape[-2]), -2)[..., :outputs, :]

    scale_dtype = scales.dtype
    scales = for_each_output(scales.float())
    if zeros is not None:
        zeros = for_each_output(zeros).to(torch.int8)
    count = scales.shape[-1]
    group = _block_size(form, inputs, count)
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError("its zeros and its scales differ in shape")
    if groups is not None and (groups.shape != (inputs,) or groups.max() >= count):
        raise ValueError("its g_idx does not name a group for each input")
    order = None
    # compressed-tensors marks an order that was never set with -1.
    if groups is not None and groups.min() >= 0 and (groups != torch.arange(inputs) // group).any():
        order = groups.short().expand(values.shape)
    encoding = Encoding(dtype, group if count > 1 else None, zeros=zeros is not None, shuffled=order is not None)
    return HostQuantized(with_scale_dtype(encoding, scale_dtype), values, scales, zeros, order)


def _block_size(form: Format, size: int, count: int) -> int:
    """How many entries share each of `count` scales. The last block may be short."""
    candidates = (*form.spans, size // count) if count <= size else ()
    spans = [span for span in candidates if -(-size // span) == count]
    if not spans or (spans[0] not in form.spans and size % count):
        raise ValueError(f"{count} scales do not fit {size} values")
    return spans[0]


def _bit_width(form: Format, words: Tensor, count: int) -> int:
    """The first of the format's widths at which `count` values fill a row of 32-bit `words`."""
    for bits in form.bits:
        if -(-count * bits // 32) == words.shape[-1]:
            return bits
    raise ValueError(f"{words.shape[-1]} words do not hold {count} values")


def _unpack_bits(words: Tensor, bits: int, count: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """The first `count` fields of the last axis, which is one stream of bits, lowest first."""
    if words.dtype != dtype or words.shape[-1] != -(-count * bits // (8 * words.itemsize)):
        raise ValueError(f"{words.dtype} of shape {tuple(words.shape)} does not hold {count} values a row")
    if words.is_meta:
        return words.new_empty((*words.shape[:-1], count), dtype=torch.uint8)
    stream = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    # Each run of `bits` bytes holds eight fields.
    eights = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    fields = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        rest = eights[..., byte + 1] << (8 - shift) if shift + bits > 8 else 0
        fields.append((eights[..., byte] >> shift | rest) & (2**bits - 1))
    return torch.stack(fields, -1).flatten(-2)[..., :count]


def _signed(fields: Tensor, bits: int) -> Tensor:
    """Centre unsigned fields on zero."""
    return (fields - 2 ** (bits - 1)).view(torch.int8)
