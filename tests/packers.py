"""Quantized checkpoints, made by each format's own code. Each packer also says what its tensors stand for."""

import json
import re
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SIZES = {"hidden_size": 64, "intermediate_size": 96}


def edit(folder, tensors=None, **config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    merged = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {key: x.contiguous().clone() for key, x in merged.items() if x is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def save(folder, packer, family="llama", skip="router|gate.weight", **changes):
    """Return the eager model that the checkpoint stands for."""
    tiny.save(folder, family, **SIZES | changes)
    (config, pack), packed, plain = packer(), {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        chosen = weight.ndim == 3 and "experts" in key if packer is mxfp4 else weight.ndim == 2
        if chosen and re.search(r"\.\d+\.", key) and not re.search(f"{skip}|bias|A_log", key):
            turned = family == "gpt2"
            parts, meant = pack(key, weight.T if turned else weight)
            packed |= {key: None} | parts
            plain[key] = meant.T if turned else meant
    edit(folder, plain)
    module = tiny.eager(folder)
    edit(folder, packed, quantization_config=config)
    return module


def fp8(block=None, **settings):
    def packer():
        config = FineGrainedFP8Config(weight_block_size=block, **settings)
        quantizer = SimpleNamespace(quantization_config=config)

        def pack(key, weight):
            parts = Fp8Quantize(quantizer)._quantize_one(key, weight)
            meant = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
            values, scales = parts.values()
            return parts if block else {key: values, f"{key}_scale": scales.reshape(())}, meant

        return config.to_dict(), pack

    return packer


def compressed(form, **weights):
    def packer():
        pytest.importorskip("compressed_tensors")
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        args = QuantizationArgs(**weights)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        config = QuantizationConfig(config_groups={"group_0": scheme}, format=form, ignore=["lm_head"])
        compressor = BaseCompressor.get_value_from_registry(form)

        def pack(key, weight):
            whole = weight.shape if args.strategy == "tensor" else (1, args.group_size or weight.shape[1])
            span = args.block_structure or whole
            low, high = (s * torch.max_pool2d(s * weight[None], span, ceil_mode=True)[0] for s in (-1, 1))
            scale, zero = calculate_qparams(
                *(x.flatten() if args.strategy == "tensor" else x for x in (low, high)), args
            )
            parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
            meant = compressor.decompress(parts, scheme)["weight"]
            return {key.removesuffix("weight") + name: x for name, x in parts.items()}, meant

        return config.model_dump(mode="json"), pack

    return packer


def _by_vllm(weight, bits, group):
    pytest.importorskip("vllm")
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import ScalarType

    return quant_utils, *quant_utils.quantize_weights(weight.T, ScalarType.uint(bits, None), group, zero_points=True)


def awq(scale_dtype=torch.float32):
    def pack(key, weight):
        utils, meant, values, exact, zeros = _by_vllm(weight, 4, 32)
        scales = exact.to(scale_dtype)
        meant = meant * (scales / exact).repeat_interleave(32, 0)
        parts = {name: utils.awq_pack(x, 4, *x.shape) for name, x in {"qweight": values, "qzeros": zeros}.items()}
        return {key.removesuffix("weight") + name: x for name, x in (parts | {"scales": scales}).items()}, meant.T

    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, pack


def gptq(bits=4, group=32, desc_act=False, layout="gptq"):
    def pack(key, weight):
        size, generator = weight.shape[1], torch.Generator().manual_seed(weight.shape[1])
        order = torch.randperm(size, generator=generator) if desc_act else torch.arange(size)
        utils, meant, values, scales, zeros = _by_vllm(weight[:, order], bits, group)
        back, zeros = order.argsort(), (zeros - int(layout == "gptq")) % 2**bits
        parts = {
            "qweight": utils.gptq_pack(values[back], bits, *values.shape),
            "qzeros": utils.pack_cols(zeros, bits, *zeros.shape),
            "scales": scales,
            "g_idx": (back // (group if group > 0 else size)).int(),
        }
        return {key.removesuffix("weight") + name: x for name, x in parts.items()}, meant[back].T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act}
    return lambda: (config | {"checkpoint_format": layout}, pack)


def mxfp4():
    def pack(key, weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        meant = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, meant

    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}, pack


def modelopt(algorithm):
    """ModelOpt's own packer needs a GPU, so the values are random, and vLLM's decoder says what NVFP4's stand for."""

    def pack_fp8(key, weight):
        scale = weight.abs().max() / 448
        values = (weight / scale).to(torch.float8_e4m3fn)
        return {key: values, f"{key}_scale": scale}, values.float() * scale

    def pack_blocks(key, weight):
        values = (50 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
        scales = (1 + torch.rand([-(-size // 128) for size in weight.shape])) * 1e-3
        meant = values.float() * scales.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        return {key: values, f"{key}_scale": scales[:, None, :, None]}, meant

    def pack_nvfp4(key, weight):
        pytest.importorskip("vllm")
        from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

        outputs, inputs = weight.shape
        values = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        scales = (100 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
        overall = (1 + torch.rand(())) * 1e-4
        meant = dequantize_to_dtype(values, scales, overall, torch.float32, swizzle=False)
        return {key: values, f"{key}_scale": scales, f"{key}_scale_2": overall}, meant

    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    return lambda: (config, {"FP8": pack_fp8, "FP8_PB_WO": pack_blocks, "NVFP4": pack_nvfp4}[algorithm])


def compressed_nvfp4():
    """The package's own decoder rounds to bfloat16, so its parts are applied here in float32."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="nvfp4-pack-quantized", ignore=["lm_head"])

    def pack(key, weight):
        outputs, inputs = weight.shape
        values = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        scales = (100 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
        overall = (1 + torch.rand(1)) * 5e3
        codes = unpack_fp4_from_uint8(values, outputs, inputs, torch.float32)
        meant = dequantize(codes, scales.float(), args=scheme.weights, global_scale=overall, dtype=torch.float32)
        return {f"{key}_packed": values, f"{key}_scale": scales, f"{key}_global_scale": overall}, meant

    return config.model_dump(mode="json"), pack


def move_to_modelopts_file(folder):
    """Older releases of ModelOpt name the quantization only in a file of their own."""
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_algo": config.pop("quantization_config")["quant_algo"], "exclude_modules": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )


PACKERS = {
    "fp8 tensor": fp8(),
    "fp8 block": fp8((16, 32)),
    "fp8 block, powers of two": fp8((32, 32), scale_fmt="ue8m0"),
    "fp8 channel": compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
    "fp8 short blocks": compressed("float-quantized", type="float", strategy="block", block_structure=[48, 48]),
    "w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "w8a8 tensor, zeros": compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "w4a16": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "w4a16 zeros": compressed("pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=False),
    "w3a16": compressed("pack-quantized", num_bits=3, strategy="group", group_size=32, symmetric=False),
    "w8a16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "awq": awq,
    "gptq": gptq(),
    "gptq act-order": gptq(desc_act=True),
    "gptq v2, 8 bits, no groups": gptq(8, -1, layout="gptq_v2"),
    "gptq 2 bits": gptq(2),
    "mxfp4": mxfp4,
    "modelopt fp8": modelopt("FP8"),
    "nvfp4": modelopt("NVFP4"),
    "nvfp4, compressed-tensors": compressed_nvfp4,
    "awq, float16 scales": partial(awq, torch.float16),
}
