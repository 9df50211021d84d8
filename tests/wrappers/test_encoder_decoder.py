"""An encoder-decoder model's two programs, against eager PyTorch."""

import jax
import numpy as np
import pytest
import speech
import torch
from transformers import AutoModelForSpeechSeq2Seq

from torch_tpu_bridge.compile_cache.jit import XlaCompiler
from torch_tpu_bridge.compile_cache.store import DiskCache
from torch_tpu_bridge.parallel.mesh import AXIS
from torch_tpu_bridge.runtime.batch import BatchLimits, Chunk
from torch_tpu_bridge.runtime.step import PagedStep
from torch_tpu_bridge.wrappers.encoder_decoder import EncoderDecoderModel
from torch_tpu_bridge.wrappers.options import CompileOptions
from torch_tpu_bridge.wrappers.transformers import build_module


@pytest.mark.parametrize(
    ("devices", "attention", "length"),
    [
        (2, "xla", 50),
        pytest.param(3, "xla", 50, marks=pytest.mark.long),
        pytest.param(1, "pallas", 50, marks=pytest.mark.long),
        pytest.param(1, "pallas", 10, marks=pytest.mark.long),  # fewer keys than queries
    ],
)
def test_prefills_and_decodes_in_one_batch_each_read_their_own_encoder(devices, attention, length):
    module = speech.tiny_whisper(vocab_size=128, pad_token_id=0, max_source_positions=length)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    empty = build_module(module.config, torch.float32, auto=AutoModelForSpeechSeq2Seq)
    model = EncoderDecoderModel(empty, CompileOptions(XlaCompiler.of(mesh, DiskCache()), attention), (80, 2 * length))
    params = model.load_weights(module.state_dict().items())
    assert model.model_spec.rounds == [3, 3]
    assert not any("encoder." in name or "encoder_attn.k_proj" in name for name in model.graph().body.weights)

    step = PagedStep(model, BatchLimits(32, 2, 32, page_size=16, least_tokens=32))
    own, cross = step.limits.table_widths
    pages = 1 + np.random.default_rng(0).permutation(2 * (own + cross)).reshape(2, -1).astype(np.int32)
    cache = [jax.device_put(np.full(x.shape, np.nan, x.dtype), x.sharding) for x in model.cache_shapes(16, 16)]
    features = torch.randn(2, 80, 2 * length)
    tokens = torch.randint(128, (2, 24)).tolist()
    encode = jax.jit(model.encode)
    for clip, row in zip(features, pages, strict=True):
        cache = encode(params, cache, clip.numpy(), row[own:])

    for spans in [(0, 20), (0, 3)], [(20, 21), (3, 19)], [(21, 22), (19, 20)]:
        chunks = [Chunk(tokens[i][start:end], start, pages[i], state_slot=i) for i, (start, end) in enumerate(spans)]
        output, cache = step.run(params, cache, step.limits.pack(chunks))
        for i, (_, end) in enumerate(spans):
            want = speech.eager_logprobs(module, features[i], tokens[i][:end])[-1]
            np.testing.assert_allclose(jax.nn.log_softmax(output.logits[i]), want, atol=1e-3)
