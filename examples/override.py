"""A Flax model of one's own, for an architecture that neither vLLM nor Transformers has.

python examples/override.py
"""

import tempfile

import jax.numpy as jnp
from flax import nnx
from jax import Array
from transformers import AutoConfig, PreTrainedConfig

import torch_tpu_bridge as ttb


class OneLayerConfig(PreTrainedConfig):
    model_type = "one_layer"
    vocab_size: int = 256
    hidden_size: int = 64
    num_attention_heads: int = 4
    num_hidden_layers: int = 1
    max_position_embeddings: int = 128


class OneLayer(nnx.Module):
    def __init__(self, config: OneLayerConfig, rngs: nnx.Rngs) -> None:
        size, self.heads = config.hidden_size, config.num_attention_heads
        self.tokens = nnx.Embed(config.vocab_size, size, rngs=rngs)
        self.places = nnx.Embed(config.max_position_embeddings, size, rngs=rngs)
        self.q, self.k, self.v, self.out = (nnx.Linear(size, size, rngs=rngs) for _ in range(4))
        self.lm_head = nnx.Linear(size, config.vocab_size, rngs=rngs)

    def __call__(self, kv_caches: ttb.KVCaches, input_ids: Array, attention_metadata: ttb.AttentionMetadata) -> Array:
        x = self.tokens(input_ids) + self.places(attention_metadata.positions)
        q, k, v = (project(x).reshape(len(x), self.heads, -1) for project in (self.q, self.k, self.v))
        return self.lm_head(jnp.tanh(x + self.out(kv_caches.attend(q, k, v).reshape(x.shape))))


AutoConfig.register("one_layer", OneLayerConfig, exist_ok=True)

if __name__ == "__main__":
    ttb.register_model("OneLayerForCausalLM", OneLayer)
    with tempfile.TemporaryDirectory() as folder:
        OneLayerConfig(architectures=["OneLayerForCausalLM"]).save_pretrained(folder)
        model = ttb.load(folder, impl="flax_nnx", load_format="dummy")
    print(model.impl, model.generate([[1, 2, 3]], max_new_tokens=4, temperature=0)[0].token_ids)
