"""Calls a Transformers model with the arguments that its `forward` takes."""

import inspect
from contextlib import suppress
from typing import Any

import torch

from ..blame import ModelCodeError, model_code
from ..errors import UnsupportedError
from ..tracing.snapshot import undoing


def numbers_its_own_positions(module: torch.nn.Module) -> bool:
    """Whether it counts from the padding token's id, as some encoders do, and would misread positions from 0."""
    return any(hasattr(part, "create_position_ids_from_input_ids") for part in module.modules())


def check_predicts_next_token(module: Any) -> None:
    """Raise if `generate` would add a placeholder to the sequence, and take the next token from its logits."""
    token_ids = torch.full((1, 2), 3)
    given = token_ids
    with suppress(ModelCodeError), undoing(module), model_code(__name__):  # it may want more than token ids
        given = module.prepare_inputs_for_generation(token_ids)["input_ids"]
    if given is not None and given.shape[-1] > token_ids.shape[-1]:
        raise UnsupportedError("It generates by filling in a placeholder token, and not from the last token's logits")


def call(module: Any, token_ids: torch.Tensor, **offered: Any) -> Any:
    """Pass those of the arguments that `forward` takes. A model that names no positions counts them itself."""
    accepted = inspect.signature(module.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    offered["return_dict"] = True
    if numbers_its_own_positions(module):
        offered.pop("position_ids", None)
    arguments = {k: v for k, v in offered.items() if k in accepted or (takes_any and "position" not in k)}
    with model_code():
        output = module(token_ids, **arguments)
    if not isinstance(output, dict) or output.get("logits") is None:
        raise UnsupportedError("Its forward returns no ModelOutput with logits")
    if output["logits"].shape[:-1] != token_ids.shape:
        raise UnsupportedError("Its forward does not give one row of logits for each token")
    return output
