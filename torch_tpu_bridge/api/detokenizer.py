"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class IncrementalDetokenizer:
    """Decodes a continuation as its tokens arrive, up to its first stop string.

    A token's text depends on those before it: it may end a character, or begin with a space that is dropped at the
    start of a text. So each is decoded together with a few that precede it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        # The context must not begin in the middle of a character.
        contexts = [list(prompt[-size:]) for size in range(4, 8)]
        self._context = next((ids for ids in contexts if not self._decode(ids).startswith(_INCOMPLETE)), contexts[0])
        self._pending: list[int] = []
        # Special tokens have no text in which to find a stop string.
        added_vocab = tokenizer.get_added_vocab() if stop else {}
        self._stop_tokens = {token for text, token in added_vocab.items() if text in stop}
        self.text = ""
        self.stopped = False

    def add(self, tokens: Sequence[int], last: bool) -> None:
        """Extend `text`. Tokens that end in an incomplete character are held back, unless they are the `last`."""
        self._pending += tokens
        if any(token in self._stop_tokens for token in tokens):
            self.stopped = True
            last = True
            self._pending.pop()
        new_text = self._pending_text()
        if not last and (not new_text or new_text.endswith(_INCOMPLETE)):
            return
        self._context = self._pending
        self._pending = []
        old_length = len(self.text)
        self.text += new_text
        offsets = [self.text.find(stop, max(old_length - len(stop), 0)) for stop in self._stop]
        if matches := [offset for offset in offsets if offset >= 0]:
            self.text = self.text[: min(matches)]
            self.stopped = True

    def settled(self) -> str:
        """The text, less an end that may yet turn out to begin a stop string."""
        overlaps = (size for stop in self._stop for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        return self.text[: len(self.text) - max(overlaps, default=0)]

    def _pending_text(self) -> str:
        """What the pending tokens add to the text of their context."""
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        for prefix in before, before.rstrip(_INCOMPLETE):
            if after.startswith(prefix):
                return after.removeprefix(prefix)
        # Where characters are spelled in bytes, one that is cut short spoils those before it too.
        return self._decode(self._pending)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
