import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from torch_tpu_bridge.api.detokenizer import IncrementalDetokenizer


def sentencepiece():
    """As Llama 2's: a word's space is dropped at the start of a text, and unknown characters are spelled in bytes."""
    pieces = ["▁", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.BPE(
            {piece: i for i, piece in enumerate([*pieces, "a", "b"])}, [("▁", "a"), ("▁", "b")], byte_fallback=True
        )
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return AutoTokenizer.from_pretrained(tiny.GPT2) if request.param == "byte-level" else sentencepiece()


def follow(tokenizer, prompt, rest, stop=()):
    start, tokens = tokenizer.encode(prompt), tokenizer.encode(prompt + rest)
    detokenizer, shown = IncrementalDetokenizer(tokenizer, start, stop), []
    for at in range(len(start), len(tokens)):
        detokenizer.add([tokens[at]], last=at == len(tokens) - 1)
        shown.append(detokenizer.settled())
        if detokenizer.stopped:
            break
    assert all(detokenizer.text.startswith(text) for text in shown)
    return detokenizer.text, detokenizer.stopped


@pytest.mark.parametrize(
    ("prompt", "rest"), [("a", " b  a , b ."), ("日本語", "です 🙂🙂 é"), ("a", " \ufffd b \ufffd")]
)
def test_pieces_are_whole_characters_and_keep_their_spaces(tokenizer, prompt, rest):
    assert follow(tokenizer, prompt, rest) == (rest, False)


def test_never_shows_the_start_of_a_stop_string(tokenizer):
    assert follow(tokenizer, "a", " b a a a b b", ["x", "a a b"]) == (" b a ", True)
    assert follow(tokenizer, "a", " b a a", ["a a b"]) == (" b a a", False)


def test_a_character_cut_short_spoils_only_itself(tokenizer):
    detokenizer, tokens = IncrementalDetokenizer(tokenizer, tokenizer.encode("a"), ()), tokenizer.encode("a日日")[1:-1]
    for at, token in enumerate(tokens, 1):
        detokenizer.add([token], last=at == len(tokens))
    assert detokenizer.text in ("日\ufffd", "日\ufffd\ufffd")


def test_a_special_token_can_be_a_stop_string():
    tokenizer = AutoTokenizer.from_pretrained(tiny.GPT2)
    assert follow(tokenizer, "a", " b<|endoftext|> c", ["<|endoftext|>"]) == (" b", True)
