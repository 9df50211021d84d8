"""An encoder-decoder model: its encoder runs once for each sequence, and its decoder takes the paged route."""

from typing import Any

import jax
import torch
from jax import Array
from jaxtyping import Float, Int32
from transformers import PreTrainedModel

from ..blame import model_code
from ..compiler.graph import RowSpec
from ..kernels.attention.paged import Cache
from ..ops.hooks.cross_attention import register_encoder_decoder
from ..ops.tensor import jax_dtype
from ..tracing.attributes import configs
from ..weights.store import Params
from .options import CompileOptions
from .transformers import TransformersForCausalLM

_ENCODER_INPUT = "encoder_input"


class _WholeInput(RowSpec):
    """An input that a sequence has once, however many its tokens are."""

    def for_tokens(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class EncoderDecoderModel(TransformersForCausalLM):
    """A model whose decoder attends to its encoder's output. `encode` must precede a sequence's first step.

    The encoder takes one array of floats of `input_shape`, such as a padded spectrogram.
    """

    def __init__(self, module: PreTrainedModel, options: CompileOptions, input_shape: tuple[int, ...]) -> None:
        for config in configs(module):
            config._attn_implementation = register_encoder_decoder()
        self.encoder_input = jax.ShapeDtypeStruct(input_shape, jax_dtype(module.dtype))
        self.token_inputs = {_ENCODER_INPUT: _WholeInput(input_shape, self.encoder_input.dtype)}
        super().__init__(module, options)

    def encode(
        self, params: Params, cache: list[Cache], encoder_input: Float[Array, "..."], pages: Int32[Array, " pages"]
    ) -> list[Cache]:
        """The cache with one sequence's cross-attention keys and values in its `pages`."""
        inputs = {_ENCODER_INPUT: encoder_input}
        return self.graph().encode(self._specs(params), params, cache, inputs, pages, self._cache_layout.addresses)

    def why_prefixes_differ(self, max_model_len: int) -> str:
        return "each token's keys and values depend on the encoder's input"

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: Any) -> Any:
        with model_code():
            output = self.module(
                given[_ENCODER_INPUT],
                decoder_input_ids=token_ids,
                decoder_attention_mask=torch.ones_like(token_ids),
                use_cache=False,
                return_dict=True,
            )
        return output["logits"], {}
