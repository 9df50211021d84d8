"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class IncrementalDetokenizer:
    """The text of a continuation, up to its first stop string.

    A token's text depends on those before it: it may end a character, or begin with a space that is dropped at the
    start of a text. So each is decoded together with a few that precede it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        contexts = [list(prompt[-size:]) for size in range(4, 8)]
        self._context = next((ids for ids in contexts if not self._decode(ids).startswith(_INCOMPLETE)), contexts[0])
        self._pending: list[int] = []
        # Special tokens have no text in which to find a stop string.
        self._stop_tokens = (
            {token for text, token in tokenizer.get_added_vocab().items() if text in stop} if stop else set()
        )
        self.text, self.stopped = "", False

    def add(self, tokens: Sequence[int], last: bool) -> None:
        self._pending += tokens
        if any(token in self._stop_tokens for token in tokens):
            self.stopped = last = True
            self._pending.pop()
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        kept = before.rstrip(_INCOMPLETE)
        # Where characters are spelled in bytes, one that is cut short spoils those before it too.
        new = (
            after.removeprefix(before if after.startswith(before) else kept)
            if after.startswith(kept)
            else self._decode(self._pending)
        )
        if not last and (not new or new.endswith(_INCOMPLETE)):
            return
        self._context, self._pending = self._pending, []
        old, self.text = len(self.text), self.text + new
        found = [at for stop in self._stop if (at := self.text.find(stop, max(old - len(stop), 0))) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True

    def settled(self) -> str:
        """The text, less an end that may yet turn out to begin a stop string."""
        starts = (size for stop in self._stop for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        return self.text[: len(self.text) - max(starts, default=0)]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
