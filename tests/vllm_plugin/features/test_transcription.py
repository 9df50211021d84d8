"""Whisper through vLLM: the real model behind the server's endpoints, and a tiny one in this process."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import loopback
import numpy as np
import pytest
import serving
import speech
import tiny
import torch
import transformers
import unpatched
from vllm.exceptions import VLLMValidationError

from torch_tpu_bridge.vllm_plugin import audio

pytest.importorskip("av")

EXPERTS = {"enable_expert_parallel": True}
SENTENCES = (
    "The quick brown fox jumps over the lazy dog.",
    "Hello, how are you today? I would like a cup of tea.",
)


@pytest.fixture(scope="module")
def http():
    flags = "--max-num-seqs", 2, "--max-model-len", 64, "--max-num-batched-tokens", 64
    with loopback.server(speech.WHISPER, *flags, "--enforce-eager") as (_, client):
        yield client


@pytest.fixture(scope="module")
def transcript():
    """Transformers' own, of some samples."""
    processor = transformers.AutoProcessor.from_pretrained(speech.WHISPER)
    module = transformers.WhisperForConditionalGeneration.from_pretrained(speech.WHISPER)

    def of(samples, **options):
        features = processor(samples, sampling_rate=speech.RATE, return_tensors="pt").input_features
        return processor.decode(module.generate(features, **options)[0], skip_special_tokens=True)

    return of


def post(http, file, endpoint="transcriptions", **fields):
    return http.post(f"/v1/audio/{endpoint}", files={"file": ("clip", file)}, data={"temperature": 0} | fields)


@pytest.mark.e2e
def test_requests_at_once_each_get_transformers_transcript(http, transcript):
    clips = [speech.spoken(text) for text in SENTENCES]
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda clip: post(http, speech.encoded(clip), language="en").json()["text"], clips))
    assert texts == [transcript(clip, language="en") for clip in clips]
    assert "how are you today" in texts[1].lower()


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "Invalid or (unsupported|corrupted) audio"),
        (lambda: b"not audio" * 100, "Invalid or (unsupported|corrupted) audio"),
        (lambda: speech.encoded(np.zeros(100))[:30], "Invalid or (unsupported|corrupted) audio"),
        (lambda: speech.encoded(np.zeros(0)), "no samples"),
        (lambda: speech.encoded(np.full(speech.RATE, np.nan)), "NaN"),
        (lambda: speech.encoded(np.zeros(601 * 8000), 8000, "FLAC", "PCM_16"), "maximum allowed duration of 600s"),
        (lambda: bytes(26 * 2**20), "(?i)file size"),
    ],
    ids=["empty", "text", "cut", "no samples", "nan", "long", "large"],
)
def test_audio_that_is_broken_or_too_large_fails_alone_and_by_name(http, make, message):
    response = post(http, make())
    assert response.status_code in (400, 413), response.text
    assert re.search(message, response.text), response.text
    assert http.get("/health").is_success


@pytest.mark.e2e
@pytest.mark.long
def test_languages_are_detected_and_translated_and_text_is_streamed(http, transcript):
    clip = speech.spoken("Hola, buenos días. Me gusta mucho la música.", "es")
    file = speech.encoded(clip)
    want = transcript(clip)
    assert want != transcript(clip, language="en")
    assert post(http, file).json()["text"] == want
    translated = post(http, file, "translations", language="es").json()["text"]
    assert translated == transcript(clip, language="es", task="translate")
    lines = post(http, file, stream=True).text.split("data: ")[1:-1]
    assert "".join(json.loads(line)["choices"][0]["delta"]["content"] for line in lines).strip() == want.strip()


@pytest.mark.e2e
@pytest.mark.long
def test_a_long_recording_is_split_and_other_formats_are_read(http):
    clip = speech.spoken(SENTENCES[1])
    recording = np.concatenate([clip, np.zeros(31 * speech.RATE - len(clip)), clip])
    text = post(http, speech.encoded(recording, format="MP3", subtype=None), language="en").json()["text"]
    assert text.lower().count("how are you today") == 2
    stereo = speech.encoded(np.stack([clip, clip], 1).repeat(3, 0), 3 * speech.RATE, "FLAC", "PCM_16")
    verbose = post(http, stereo, language="en", response_format="verbose_json").json()
    assert "how are you today" in verbose["segments"][0]["text"].lower()


def save_tiny(folder):
    module = speech.tiny_whisper()
    module.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(speech.WHISPER)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return module


def noise(count):
    rng = np.random.default_rng(0)
    return [rng.normal(size=rng.integers(4000, speech.RATE)).cumsum().astype(np.float32) / 99 for _ in range(count)]


def prompt_for(clip):
    encoder = {"prompt": "", "multi_modal_data": {"audio": (clip, speech.RATE)}}
    return {"encoder_prompt": encoder, "decoder_prompt": {"prompt_token_ids": speech.PROMPT}}


def eager_rows(module, clip, tokens):
    """The log-probabilities from which each of `tokens` was chosen."""
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    features = extractor(clip, sampling_rate=speech.RATE, return_tensors="pt").input_features[0]
    return speech.eager_logprobs(module, features, speech.PROMPT + tokens)[len(speech.PROMPT) - 1 : -1]


def assert_as_eager(module, clips, results):
    for clip, got in zip(clips, serving.completions(results), strict=True):
        want = eager_rows(module, clip, got.token_ids)
        np.testing.assert_allclose(got.logprobs, want[range(len(want)), got.token_ids], atol=2e-3)
        np.testing.assert_allclose(got.logprobs, want.max(1).values, atol=2e-3)


@pytest.mark.e2e
@pytest.mark.long
def test_the_generation_config_suppresses_tokens_as_in_transformers(tmp_path):
    module = save_tiny(tmp_path)
    (clip,) = noise(1)
    always, at_first = eager_rows(module, clip, [0])[0].topk(2).indices.tolist()
    transformers.GenerationConfig(suppress_tokens=[always], begin_suppress_tokens=[at_first]).save_pretrained(tmp_path)
    with serving.serve(tmp_path, enforce_eager=True) as llm:
        (got,) = serving.completions(llm.generate(prompt_for(clip), serving.greedy(12)))
        (later,) = llm.generate(prompt_for(clip), serving.greedy(3, logit_bias={always: 100, at_first: 50}))
    want = eager_rows(module, clip, got.token_ids)
    want[:, always] = want[0, at_first] = -torch.inf
    assert got.token_ids == want.argmax(1).tolist()
    assert list(later.outputs[0].token_ids) == [got.token_ids[0], at_first, at_first]


@pytest.mark.e2e
@pytest.mark.long
def test_quantized_weights_in_bfloat16_keep_the_words():
    options = {"dtype": "bfloat16", "quantization": "int8", "enforce_eager": True, "max_model_len": 64}
    with serving.serve(speech.WHISPER, tensor_parallel_size=2, **options) as llm:
        (result,) = llm.generate(prompt_for(speech.spoken(SENTENCES[1])), serving.greedy(24, ignore_eos=False))
    assert "how are you today" in result.outputs[0].text.lower()


def configure(model, **options):
    return serving.vllm.EngineArgs(str(model), **options).create_engine_config()


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(
        folder := tmp_path_factory.mktemp("config")
    )
    return folder


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "--speculative-config"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"kv_transfer_config": {"kv_connector": "BridgeConnector", "kv_role": "kv_both"}}, "--kv-transfer-config"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"additional_config": {"attention_groups": True}, "data_parallel_size": 2} | EXPERTS, "attention_groups"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({"worker_cls": "torch_tpu_bridge.vllm_plugin.precompile.CompilingWorker"}, "precompile"),
        ({"limit_mm_per_prompt": {"audio": 0}}, "limit of no audio"),
    ],
)
def test_what_cannot_go_with_an_encoder_is_refused_by_name(config_only, options, name):
    with pytest.raises(NotImplementedError, match=f"{name}.* is not supported with an encoder-decoder"):
        configure(config_only, **options)


def test_another_encoder_decoder_is_refused(config_only, monkeypatch):
    monkeypatch.setattr(audio, "_ENCODER_LENGTHS", {"Another": ""})
    with pytest.raises(NotImplementedError, match=r"encoder-decoder model \(WhisperFor\w+\) is not supported"):
        configure(config_only)


def test_without_the_audio_extra_the_error_names_it(config_only, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(NotImplementedError, match=r"needs av\. It is in the extra torch-tpu-bridge\[audio\]"):
        configure(config_only)


def test_vllm_still_cuts_long_audio_short():
    """Once this fails, `compat.check_audio_lengths` can go."""
    from vllm.model_executor.models import whisper

    source = unpatched.source(whisper, "WhisperMultiModalProcessor", "_get_hf_mm_inputs")
    assert "truncation=True" in source
    assert "raise" not in source


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    module = save_tiny(folder := tmp_path_factory.mktemp("whisper"))
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 96, "num_gpu_blocks_override": 19}
    options |= {"tensor_parallel_size": 3, "generation_config": "vllm", "enable_prefix_caching": True}
    with serving.serve(folder, **options) as llm:
        yield llm, module


@pytest.mark.e2e
@pytest.mark.long
def test_requests_join_and_are_preempted_with_no_compile(engine):
    llm, module = engine
    clips = noise(6)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    with (
        tiny.counted() as events,
        mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt,
    ):
        results = llm.generate(list(map(prompt_for, clips)), [serving.greedy(60 - 7 * n) for n in range(6)])
    assert not events["backend_compile"]
    assert preempt.called
    assert len({tuple(result.outputs[0].token_ids[:20]) for result in results}) == len(clips)
    assert_as_eager(module, clips, results)
    serving.assert_nothing_leaked(llm)


@pytest.mark.e2e
@pytest.mark.long
def test_bad_audio_is_refused_and_an_abort_frees_its_pages(engine):
    llm, module = engine
    with pytest.raises(VLLMValidationError, match=r"1\.50 s long, and the model takes 1 s"):
        llm.generate(prompt_for(np.zeros(24000, np.float32)))
    with pytest.raises(VLLMValidationError, match="one audio clip in a prompt, not 0"):
        llm.generate({"prompt_token_ids": speech.PROMPT})
    good, other = noise(2)
    llm.llm_engine.add_request("aborted", prompt_for(other), serving.greedy(50))
    llm.llm_engine.step()
    llm.llm_engine.abort_request(["aborted"])
    short = prompt_for(other[:4000])
    short["encoder_prompt"]["mm_processor_kwargs"] = {"padding": "longest"}
    failed, result = llm.generate([short, prompt_for(good)], serving.greedy(8))
    assert "features have shape (80, 25), not (80, 100)" in failed.outputs[0].stop_reason
    assert_as_eager(module, [good], [result])
    serving.assert_nothing_leaked(llm)


@pytest.mark.e2e
@pytest.mark.long
def test_new_weights_reach_the_encoder_of_a_request_under_way(engine):
    llm, module = engine
    (clip,) = noise(1)
    core = llm.llm_engine
    core.add_request("under way", prompt_for(clip), serving.greedy(20))
    for _ in range(4):
        core.step()
    module.model.encoder.conv1.weight.data.neg_()
    llm.collective_rpc("sync_weights", args=(module.state_dict(),))
    results = []
    while core.has_unfinished_requests():
        results += core.step()
    (got,) = serving.completions(results[-1:])
    want = eager_rows(module, clip, got.token_ids)[range(20), got.token_ids]
    np.testing.assert_allclose(got.logprobs[8:], want[8:], atol=2e-3)
