"""Patches to vLLM's model registry, layers and weight loaders."""

from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any


def inspect_models_in_process(registry: Any) -> None:
    """Have the registry's module import a model's class in this process.

    vLLM does it in a new interpreter, lest it start CUDA, which adds many seconds to a first start. Drop this when
    that is left to the platform.
    """
    registry._run_in_subprocess = lambda function: function()


def accept_any_causal_model(registry: Any, stand_in: str) -> None:
    """Have `ModelRegistry` resolve any causal model of Transformers, or of trusted code, to the class `stand_in`.

    vLLM turns away a model whose attention is inline. Drop this when a platform may vouch for one.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    resolve = registry._try_resolve_transformers

    def resolve_or_accept(architecture: str, model_config: Any) -> str | None:
        config = model_config.hf_config
        auto_map = getattr(config, "auto_map", None) or {}
        if model_config.trust_remote_code and "AutoModelForCausalLM" in auto_map:
            return stand_in
        if model_config.model_impl == "transformers" and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return stand_in
        return resolve(architecture, model_config)

    registry._try_resolve_transformers = resolve_or_accept


def pass_over_model_classes(registry: Any, stand_in: str, is_passed_over: Callable[[str], bool]) -> None:
    """Have `ModelRegistry` resolve each architecture for which `is_passed_over` holds to the class `stand_in`.

    vLLM gives up on a model whose class imports a GPU kernel. Drop this when it falls back to Transformers' class.
    """
    normalize = registry._normalize_arch

    def normalize_or_pass_over(architecture: str, model_config: Any) -> str:
        return stand_in if is_passed_over(architecture) else normalize(architecture, model_config)

    registry._normalize_arch = normalize_or_pass_over


def leave_transformers_classes_alone(backend: Any) -> None:
    """Keep the module of vLLM's Transformers back end from preparing Transformers' classes for `torch.compile`.

    It changes the class itself, so that every later instance in the process skips its hooks, such as the one that
    brings in images. Drop this when those instances run their hooks.
    """
    backend.support_torch_compile = lambda **_: lambda kind: kind


def replace_moe_forward(runner: Any, forward: Callable[..., Any]) -> None:
    """Have one `MoERunner` call `forward` in place of `torch.ops.vllm.moe_forward`.

    That operator is opaque to a trace, and its routing and matmuls are GPU kernels. Drop this when a platform can give
    its own.
    """
    runner._forward_entry = forward


def set_weight_files(loader: Any, model: str, files: list[str]) -> None:
    """Have one weight loader read exactly `files` for the checkpoint named `model`.

    Left alone, it takes every `.safetensors` file in a folder that has no index. Drop this when it picks the files that
    Transformers does, or can be given a list.
    """
    prepare = loader._prepare_weights

    def prepare_given_files(name: str, *others: Any) -> Any:
        if name != model:
            return prepare(name, *others)
        if loader.load_config.load_format == "runai_streamer":
            return files
        folder = str(Path(files[0]).parent)
        use_safetensors = files[0].endswith(".safetensors")
        index_file = ""
        return folder, files, use_safetensors, index_file

    loader._prepare_weights = prepare_given_files


@cache
def check_audio_lengths(processor: Any, bad_request: Any) -> None:
    """Have Whisper's multimodal processor refuse a clip that is empty, or longer than the encoder takes.

    vLLM pads the one to silence, in which the model hears words. It cuts the other short, unless the speech-to-text
    endpoints have split it first. Drop this when vLLM refuses both.
    """
    inputs_of = processor._get_hf_mm_inputs

    @wraps(inputs_of)
    def inputs_of_whole_clips(self: Any, mm_items: Any, hf_kwargs: Any) -> Any:
        extractor = self.info.get_feature_extractor(**hf_kwargs)
        for clip in mm_items.get("audio") or ():
            if not len(clip):
                raise bad_request("The audio has no samples.", parameter="audio")
            if len(clip) > extractor.n_samples:
                raise bad_request(
                    f"The audio is {len(clip) / extractor.sampling_rate:.2f} s long, and the model takes "
                    f"{extractor.chunk_length} s. Split it, or send it to /v1/audio/transcriptions, which does.",
                    parameter="audio",
                )
        return inputs_of(self, mm_items, hf_kwargs)

    processor._get_hf_mm_inputs = inputs_of_whole_clips
