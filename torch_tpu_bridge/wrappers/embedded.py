"""A language model whose tokens may bring their own embeddings."""

from enum import IntEnum
from typing import Any

import torch

from ..blame import model_code
from ..compiler.graph import RowSpec
from ..compiler.passes.token_axes import prime_token_count
from ..errors import UnsupportedError
from ..ops.tensor import jax_dtype
from .options import CompileOptions
from .paged_trace import trace_module
from .transformers import TransformersForCausalLM

# Token inputs: an embedding, and its `EntryPoint`, or 0 for a token that brings none.
EMBEDDINGS = "embeddings"
EMBEDDED = "embedded"


class EntryPoint(IntEnum):
    """Where an embedding that a token brings enters the model."""

    TABLE = 1  # in place of the table's output
    DECODER = 2  # in place of what a vision-language model would give its language model


class EmbeddedModel(TransformersForCausalLM):
    """The generic wrapper with `EMBEDDINGS`. A row of those holds `depth` vectors, and the first is the embedding."""

    def __init__(self, module: Any, options: CompileOptions, depth: int = 1) -> None:
        table = module.get_input_embeddings().weight
        self.width: int = table.shape[1]
        rows = RowSpec((depth * self.width,), jax_dtype(table.dtype))
        self.token_inputs = {EMBEDDINGS: rows, EMBEDDED: RowSpec(), **self.token_inputs}
        super().__init__(module, options)

    def check_takes_prompt_embeddings(self) -> None:
        """Raise unless replacing the table's output is the same program as giving `forward` `inputs_embeds`."""
        table = self.module.get_input_embeddings()
        count = prime_token_count([tensor.shape for tensor in self.weights.tensors.values()])

        def digest(is_argument: bool) -> str:
            def call(token_ids: torch.Tensor, positions: torch.Tensor, embeddings: torch.Tensor) -> Any:
                given = {"inputs_embeds": embeddings} if is_argument else {"input_ids": token_ids}
                given |= {"position_ids": positions, "attention_mask": torch.ones_like(token_ids)}
                with table.register_forward_hook(lambda *_: None if is_argument else embeddings), model_code():
                    return self.module(**given, use_cache=False, return_dict=True)["logits"], {}

            rows = RowSpec((self.width,), self.token_inputs[EMBEDDINGS].dtype)
            return trace_module(call, self.weights, {EMBEDDINGS: rows}, count).used().digest()

        if digest(True) != digest(False):
            raise UnsupportedError("It does more with a token's id than look up its embedding")

    def _call(self, token_ids: torch.Tensor, positions: torch.Tensor, **given: Any) -> Any:
        is_embedded = given.pop(EMBEDDED)[..., None] == EntryPoint.TABLE.value
        embeddings = given.pop(EMBEDDINGS)[..., : self.width]

        def replace(table: torch.nn.Module, args: Any, looked_up: torch.Tensor) -> torch.Tensor:
            return torch.where(is_embedded, embeddings, looked_up)

        with self.module.get_input_embeddings().register_forward_hook(replace):
            return super()._call(token_ids, positions, **given)
