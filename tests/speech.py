"""Speech from espeak-ng, a tiny Whisper, and what Transformers makes of them."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers

WHISPER = "openai/whisper-tiny"
RATE = 16000
PROMPT = [50258, 50259, 50359, 50363]  # to transcribe English, with no timestamps


def spoken(text, voice="en-us"):
    from scipy.signal import resample_poly

    soundfile = pytest.importorskip("soundfile")
    if not shutil.which("espeak-ng"):
        pytest.skip("Making speech needs the program espeak-ng.")
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)))
    return resample_poly(samples, RATE, rate).astype(np.float32)


def encoded(samples, rate=RATE, format="WAV", subtype="FLOAT"):
    file = io.BytesIO()
    pytest.importorskip("soundfile").write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def tiny_whisper(**settings):
    """It takes one second, as 50 positions. Its weights are large enough for the audio to change every token."""
    sizes = {"d_model": 48, "encoder_layers": 3, "decoder_layers": 3, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
    sizes |= {"encoder_attention_heads": 3, "decoder_attention_heads": 3, "init_std": 0.3}
    sizes |= {"max_source_positions": 50, "max_target_positions": 96, "decoder_start_token_id": PROMPT[0]}
    torch.manual_seed(0)
    module = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes | settings)).eval()
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return module


@torch.no_grad()
def eager_logprobs(module, features, tokens):
    return module(features[None], decoder_input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
