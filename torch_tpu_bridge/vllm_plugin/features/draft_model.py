"""Speculative decoding with any smaller model that has the target's vocabulary."""

from collections.abc import Sequence

import numpy as np

from ...errors import InputError, UnsupportedError, cause_of
from ...runtime.factory import ModelFactory
from ...weights.source import Source
from ...wrappers.paged import PagedModel
from ..models.drafts import draft_checkpoint, draft_options, draft_weights
from .drafting import DraftSpeculation, FirstPass
from .protocol import LoadedModel, RunningStep


class DraftModelSpeculation(DraftSpeculation):
    """Proposes with a causal language model of its own, which reads only the tokens. It runs as Transformers' class."""

    methods = ("draft_model",)

    def load(self, loaded: LoadedModel) -> None:
        super().load(loaded)
        self._check_token_budget(loaded)
        own = self.settings.draft_model_config
        target = self.config.model_config
        source = Source(own.model, own.revision, own.trust_remote_code, own.code_revision, target.hf_token)
        saved = source.config()  # vLLM has rewritten its copy, if the family has an MTP layer
        checkpoint = draft_checkpoint(self.config, own, saved) if loaded.params else None
        options = draft_options(loaded.model, self.settings.quantization, saved, checkpoint)
        options = options._replace(expert_parallel=options.expert_parallel and own.is_moe)
        factory = ModelFactory(source, target.dtype, "transformers", checkpoint, saved)  # type: ignore[arg-type]
        try:
            draft = factory.build(options, loaded.limits).model
            assert isinstance(draft, PagedModel)
            if draft.has_state_table:
                raise UnsupportedError("It has a recurrent state")
            if reason := draft.why_prefixes_differ(target.max_model_len):
                raise UnsupportedError(f"Its pages cannot be shared as the target's are, since {reason}")
        except UnsupportedError as error:
            raise UnsupportedError(f"{own.model} is not supported as a draft model. {cause_of(error)}.") from error
        if draft.vocab_size != loaded.model.vocab_size:
            raise InputError(f"The draft has {draft.vocab_size} logits, and the target {loaded.model.vocab_size}.")
        self.draft = draft
        self.draft_params = draft_weights(draft, checkpoint, loaded.free_bytes, wanted=bool(loaded.params))

    def _check_token_budget(self, loaded: LoadedModel) -> None:
        """Raise if a step's token budget has no room for the smallest chunk beside the draft's token.

        vLLM's scheduler keeps one token of a step for the draft, and would wait forever for a chunk that needs it.
        That is a token with its draft tokens, or a whole block of a recurrent model whose prefixes are cached.
        """
        budget = self.config.scheduler_config.max_num_batched_tokens
        has_whole_blocks = loaded.model.has_state_table and self.config.cache_config.enable_prefix_caching
        if budget == 1 + loaded.limits.drafts or (has_whole_blocks and budget == loaded.limits.page_size):
            raise InputError(f"With this draft model, --max-num-batched-tokens must be more than {budget}.")

    def _first_pass(self, running: RunningStep, tokens: Sequence[list[int]], drafting: np.ndarray) -> FirstPass:
        """The step's accepted tokens, and the one sampled after them, for which the scheduler has left room.

        Of those that were draft tokens, all but the last are in the draft's KV cache already.
        """
        _, _, computed_lens, scheduled = running.scheduled
        lengths = np.array([*map(len, tokens)])
        step_ends = computed_lens + scheduled
        first_drafts = step_ends - [*map(len, self._drafts)]
        starts = np.where(drafting & (lengths > first_drafts + 1), lengths - 2, computed_lens)
        ends = np.minimum(step_ends + drafting, lengths)
        token_ids = [token for own, start, end in zip(tokens, starts, ends, strict=True) for token in own[start:end]]
        counts = ends - starts
        return FirstPass(token_ids, starts, counts, counts.cumsum() - 1, {})
