"""A checkpoint's own code: one small decoder, with its attention written in several ways."""

import os
from pathlib import Path

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

if "RAN_MARKER" in os.environ:
    Path(os.environ["RAN_MARKER"]).touch()


class HomeMadeConfig(PreTrainedConfig):
    model_type = "home_made"

    def __init__(self, style="interface", **others):
        self.style, self.vocab_size, self.hidden_size, self.max_position_embeddings = style, 203, 32, 64
        self.num_hidden_layers, self.num_attention_heads = 2, 4
        super().__init__(**others)


def inline(module, q, k, v, mask, **_):
    if module.style == "no chunks":  # right for a prompt and for one token, but not for several after a past
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1).transpose(1, 2), None
    scores = q @ k.mT / 8**0.5
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    if module.style == "ahead, later on":
        visible |= (torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] == 3) & (torch.arange(k.shape[2]) == 4)
    if module.style != "both ways":
        scores = scores.masked_fill(~visible, -torch.inf)
    if module.style == "best keys":  # the code changes course once there are more than 30
        scores = scores.masked_fill(scores < scores.topk(min(30, k.shape[2])).values[..., -1:], -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2), None


class Layer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.config, self.style, self.index = config, config.style, index
        self.qkv, self.out, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x, mask, cache):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4).unbind()
        if cache is not None:
            k, v = cache.update(k, v, self.index)
        attend = (
            ALL_ATTENTION_FUNCTIONS.get(self.config._attn_implementation, inline)
            if self.style == "interface"
            else inline
        )
        return x + self.out(attend(self, q, k, v, mask)[0].flatten(2))


class HomeMadeForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = HomeMadeConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.places = nn.Embedding(203, 32), nn.Embedding(64, 32)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(2))
        self.lm_head = nn.Linear(32, 203)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, past_key_values=None, **_):
        cache = None if self.config.style == "no cache" else past_key_values
        past = 0 if cache is None else cache.get_seq_length()
        x = self.embed_tokens(input_ids) + self.places(torch.arange(past, past + input_ids.shape[1]))
        if self.config.style == "forgetful":
            x = x + nn.functional.pad(x, (0, 0, 1, -1))
        if self.config.style == "hashing":
            x = x + self.embed_tokens(input_ids * 1103515245 % 203)
        mask = create_causal_mask(self.config, x, attention_mask, cache) if self.config.style == "interface" else None
        for layer in self.layers:
            x = layer(x, mask, cache)
        if self.config.style == "unknown operator":
            x = x + mystery(x)
        return CausalLMOutputWithPast(logits=self.lm_head(x), cache=cache)


@torch.library.custom_op("home_made::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


mystery.register_fake(torch.empty_like)
