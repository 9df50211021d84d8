"""Finds the saved tensors that make up each quantized weight, and reads their layouts. No value is rounded again."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .formats import MXFP4, NVFP4, Format, integers
from .host import Encoding, HostQuantized

# What follows a stem in the names of a weight's parts. The first must be there.
_ENDINGS = {
    ".weight": {"values": ".qweight", "scales": ".scales", "zeros": ".qzeros", "groups": ".g_idx"},
    "": {
        "scales": "_scale _scale_inv _scales",
        "values": " _packed _blocks",
        "tensor_scale": "_scale_2",
        "zeros": "_zero_point",
        "groups": "_g_idx",
        "shape": "_shape",
    },
}
_AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7  # where in its word each of eight neighbouring outputs lies


def bundles(keys: Collection[str]) -> dict[str, dict[str, str]]:
    """For the name that each quantized weight would have been saved under, the keys of its parts."""
    found = {}
    for ending, roles in _ENDINGS.items():
        telling = next(iter(roles.values())).split(" ")
        for stem in dict.fromkeys(key.removesuffix(end) for key in keys for end in telling if key.endswith(end)):
            parts = {role: stem + end for role, ends in roles.items() for end in ends.split(" ") if stem + end in keys}
            if "values" in parts:
                found[stem + ending] = parts
    return found


def unpack(form: Format, parts: Mapping[str, Tensor]) -> HostQuantized:
    """All but the `groups` and the `shape` may be on the meta device. Parts that do not fit raise a `ValueError`."""
    if missing := {"scales", *["zeros"] * (form.method in ("awq", "gptq"))} - parts.keys():
        raise ValueError(f"it has no {' or '.join(missing)}")
    values, scales, zeros = parts["values"], parts["scales"], parts.get("zeros")
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if form.method == "mxfp4":
        codes = _fields(values.flatten(-2), 4, 2 * values.shape[-2:].numel(), torch.uint8)
        return replace(_coded(form, MXFP4.dtype, codes, scales), encoding=MXFP4, by_output=True)
    if form.method == "modelopt" and values.dtype == torch.uint8:  # NVFP4 scales its fp8 scales once more
        if "tensor_scale" not in parts:
            raise ValueError("it has no weight_scale_2")
        codes = _fields(values, 4, 2 * values.shape[-1], torch.uint8)
        tensor_scale = parts["tensor_scale"].float().reshape(*values.shape[:-2], 1, 1)
        return _coded(form, NVFP4.dtype, codes, scales * tensor_scale)
    if form.method in ("awq", "gptq"):
        assert zeros is not None
        return _transposed(form, values, scales, zeros, parts.get("groups"))
    if values.dtype == torch.int32 and "shape" in parts:
        *_, outputs, inputs = parts["shape"].tolist()
        bits = _width(form, values, inputs)
        values = _signed(_fields(values, bits, inputs), bits)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _signed(_fields(zeros.mT, bits, outputs), bits).mT
        return _coded(form, integers(bits), values, scales, zeros, parts.get("groups"))
    dtype = str(values.dtype).removeprefix("torch.")
    if dtype not in ("float8_e4m3fn", "float8_e5m2", *["int8"] * bool(form.bits)):
        raise ValueError(f"it has scales, and {dtype} is not a type that {form.method} gives them")
    zeros = zeros if dtype == "int8" else None  # a float's are saved, but can only be 0
    return _coded(form, dtype, values.view(torch.int8), scales, zeros, parts.get("groups"))


def _transposed(form: Format, values: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None) -> HostQuantized:
    """AWQ and GPTQ save `[in, out]`. AWQ packs the outputs, interleaved, and GPTQ packs the inputs."""
    bits = _width(form, zeros, outputs := scales.shape[1])
    zeros = (_fields(zeros, bits, outputs) + form.zero_offset) & (2**bits - 1)
    if form.method == "awq":
        packed = _fields(values, bits, outputs), zeros
        values, zeros = (x.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) for x in packed)
    else:
        values = _fields(values.mT, bits, len(values) * 32 // bits).mT
    coded = _coded(form, integers(bits), _signed(values, bits).mT, scales.mT, _signed(zeros, bits).mT, groups)
    return replace(coded, by_output=True)


def _coded(
    form: Format, dtype: str, values: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None
) -> HostQuantized:
    """A scale for the whole matrix, or for a block, is given to each of its outputs."""
    *stack, outputs, inputs = values.shape

    def for_each_output(part: Tensor) -> Tensor:
        part = part.reshape(*stack, -1, 1) if part.ndim < values.ndim else part
        if part.shape[:-2] != values.shape[:-2]:
            raise ValueError(f"scales of shape {tuple(part.shape)} do not fit values of shape {tuple(values.shape)}")
        return part.repeat_interleave(_span(form, outputs, part.shape[-2]), -2)[..., :outputs, :]

    scales, zeros = for_each_output(scales), None if zeros is None else for_each_output(zeros).to(torch.int8)
    group = _span(form, inputs, count := scales.shape[-1])
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError("its zeros and its scales differ in shape")
    if groups is not None and (groups.shape != (inputs,) or groups.max() >= count):
        raise ValueError("its g_idx does not name a group for each input")
    # compressed-tensors marks an order that was never set with -1.
    shuffled = groups is not None and bool(groups.min() >= 0) and bool((groups != torch.arange(inputs) // group).any())
    encoding = Encoding(dtype, group if count > 1 else None, zeros is not None, shuffled)
    order = groups.short().expand(values.shape) if shuffled and groups is not None else None
    return HostQuantized(encoding, values, scales, zeros, order)


def _span(form: Format, size: int, count: int) -> int:
    """How many entries share each of `count` scales. The last block may be short."""
    spans = [span for span in (*form.spans, size // count) if -(-size // span) == count] if count <= size else []
    if not spans or (spans[0] not in form.spans and size % count):
        raise ValueError(f"{count} scales do not fit {size} values")
    return spans[0]


def _width(form: Format, words: Tensor, count: int) -> int:
    if not (found := [bits for bits in form.bits if -(-count * bits // 32) == words.shape[-1]]):
        raise ValueError(f"{words.shape[-1]} words do not hold {count} values")
    return found[0]


def _fields(words: Tensor, bits: int, count: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """The first `count` fields of the last axis, which is one stream of bits, lowest first."""
    if words.dtype != dtype or words.shape[-1] != -(-count * bits // (8 * words.itemsize)):
        raise ValueError(f"{words.dtype} of shape {tuple(words.shape)} does not hold {count} values a row")
    if words.is_meta:
        return words.new_empty((*words.shape[:-1], count), dtype=torch.uint8)
    stream = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    eights = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    fields = []
    for byte, shift in (divmod(index * bits, 8) for index in range(8)):
        rest = eights[..., byte + 1] << (8 - shift) if shift + bits > 8 else 0
        fields.append((eights[..., byte] >> shift | rest) & (2**bits - 1))
    return torch.stack(fields, -1).flatten(-2)[..., :count]


def _signed(fields: Tensor, bits: int) -> Tensor:
    return (fields - 2 ** (bits - 1)).view(torch.int8)
