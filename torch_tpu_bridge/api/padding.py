"""Takes the padding off a tokenizer's batch, and notices padding that comes without its attention mask."""

import operator
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import compress, takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from .options import whole_number

TOKENIZER_OUTPUTS = "input_ids", "attention_mask", "token_type_ids"
# What else a tokenizer may return, and a model does not take.
_ANNOTATIONS = "length", "offset_mapping", "overflow_to_sample_mapping", "special_tokens_mask"


def plain(value: Any) -> Any:
    """Arrays and tensors as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_batch(prompts: Any) -> list[Any]:
    """One prompt or several, as a list of strings and lists."""
    prompts = plain(prompts)
    if isinstance(prompts, str) or (isinstance(prompts, list | tuple) and prompts and whole_number(prompts[0])):
        prompts = [prompts]
    if not isinstance(prompts, list | tuple):
        raise InputError(f"Prompts must be a string or a list, not {type(prompts).__name__}.")
    return [plain(prompt) for prompt in prompts]


def unpack(prompts: Any, keywords: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """The batch and its attention mask. A tokenizer's output may be `prompts` itself, or be spread over `keywords`."""
    fields = {}
    if isinstance(prompts, Mapping):
        fields = dict(prompts)
    elif prompts is not None:
        fields = {"input_ids": prompts}
    for name, value in keywords.items():
        if value is not None and fields.setdefault(name, value) is not value:
            subject = "The prompts are" if name == "input_ids" else f"{name} is"
            raise InputError(f"{subject} given twice.")
    if others := [name for name in fields if name not in (*TOKENIZER_OUTPUTS, *_ANNOTATIONS)]:
        raise InputError(f"The prompts have {others[0]!r}, but only input_ids and attention_mask are taken. See chat.")
    batch = as_batch(fields.get("input_ids"))
    mask = fields.get("attention_mask")
    types = fields.get("token_type_ids")
    if types is not None:
        rows = as_batch(types) if mask is None else unpadded(as_batch(types), mask)
        if any(map(any, rows)):
            raise InputError("token_type_ids are not applied, so they must all be 0.")
    return batch, mask


def unpadded(batch: Sequence[Any], attention_mask: Any) -> list[list[Any]]:
    """Each row without the tokens that its mask hides."""
    if not all(isinstance(row, list | tuple) for row in batch):
        raise InputError("attention_mask goes with token ids. Text needs no padding.")
    mask = plain(attention_mask)
    masks = [plain(row) for row in mask] if isinstance(mask, list | tuple) else [mask]
    if masks and not isinstance(masks[0], list | tuple):
        masks = [masks]
    mask_lengths = [len(row) if isinstance(row, list | tuple) else None for row in masks]
    if mask_lengths != [len(row) for row in batch]:
        raise InputError("attention_mask must have the shape of the token ids.")
    if any(entry not in (0, 1) for row in masks for entry in row):
        raise InputError("attention_mask must hold only 0 and 1.")
    return [list(compress(row, row_mask)) for row, row_mask in zip(batch, masks, strict=True)]


def suspected_padding(batch: Sequence[Any], candidates: Collection[int], dedicated: int | None) -> int | None:
    """The token that a batch without a mask seems to be padded with.

    A `dedicated` pad token has no other use at either end of a prompt. The other `candidates`, such as the
    end-of-sequence token, may also begin or end every prompt once.
    """
    rows = [row for row in batch if isinstance(row, list | tuple) and row]
    if any(dedicated in (row[0], row[-1]) for row in rows):
        return dedicated
    if len({len(row) for row in rows}) != 1:
        return None
    for token in sorted(candidates):
        for from_one_end in rows, [row[::-1] for row in rows]:
            run_lengths = {len(list(takewhile(partial(operator.eq, token), row))) for row in from_one_end}
            if len(run_lengths) > 1 or max(run_lengths) > 1:
                return token
    return None


def warn_of_padding(batch: Sequence[Any], tokenizer: PreTrainedTokenizerBase | None, configs: Sequence[object]) -> None:
    """Warn if `batch` looks padded. The user's own tokenizer may pad with its end-of-sequence or unknown token."""

    def tokens(*roles: str) -> set[int]:
        found: set[int] = set()
        for owner in (tokenizer, *configs):
            for role in roles:
                ids = getattr(owner, f"{role}_token_id", None)
                if ids is not None:
                    found.update(map(int, [ids] if whole_number(ids) else ids))
        return found

    pad = getattr(tokenizer, "pad_token_id", None)
    dedicated = None if pad in tokens("bos", "eos", "unk") else pad
    token = suspected_padding(batch, tokens("pad", "eos", "unk"), dedicated)
    if token is not None:
        warnings.warn(
            f"The prompts look padded with token {token}, and that padding is attended to. Pass the tokenizer's "
            "attention_mask, or a mask of ones if they are not padded.",
            stacklevel=4,
        )
