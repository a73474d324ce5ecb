import random

import pytest
import tiktoken
from support import prose
from tiktoken_ext.openai_public import r50k_pat_str

from config import UserError
from gptkiln.corpus import tokenizer as tokenizers
from gptkiln.weights.tokenizer_export import tokenizer_json

CL100K_PATTERN = r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""  # noqa: E501
AWKWARD = "👩‍👩‍👧 漢字。かな，e\u0301 \u00a0no-break\t tab  \n\n  trailing  \n<|endoftext|> it's 1234567\x00\r\n\ufeff"


def any_text(rng, length=60):
    ranges = [(0, 0x80), (0x20, 0x21), (0x80, 0x800), (0x800, 0xD800), (0xE000, 0x110000)]
    return "".join(chr(rng.randrange(*rng.choice(ranges))) for _ in range(rng.randrange(length)))


@pytest.fixture(scope="module")
def bpe():
    return tokenizers.train_bpe([prose(300), AWKWARD * 5], 500)


@pytest.fixture(scope="module", params=["bpe", "gpt2", "cl100k-pattern", "pretrained"])
def byte_level(request, bpe):
    if request.param == "cl100k-pattern":
        return tokenizers.from_spec(bpe.spec | {"pattern": CL100K_PATTERN}, "test")
    if request.param == "pretrained":
        return tokenizers.from_spec({"kind": "hf", "name": "x", "eot": bpe.eot, "json": tokenizer_json(bpe)}, "test")
    return request.getfixturevalue(request.param)


def test_any_text_comes_back_unchanged(byte_level):
    rng = random.Random(0)
    for text in [AWKWARD, *(any_text(rng) for _ in range(300))]:
        assert byte_level.decode(byte_level.encode(text)) == text


def test_any_text_comes_back_from_its_own_characters():
    rng = random.Random(1)
    for text in [AWKWARD, *(any_text(rng) + "." for _ in range(40))]:
        tokenizer = tokenizers.from_chars(sorted(set(text)), with_eot=True)
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_name_of_the_end_token_is_text(byte_level):
    assert byte_level.eot not in byte_level.encode("a<|endoftext|>b")


def test_cutting_a_long_document_changes_no_id(byte_level):
    rng = random.Random(2)
    words = [*prose(20).split(), "\n", "\n\n", "    ", "x,y", "(a):\n", "漢字。", "かな，", "'ll", "\t", " \n "]
    for _ in range(20):
        text = "".join(rng.choice(words) + rng.choice(["", " ", " "]) for _ in range(600))
        pieces = list(tokenizers.chunks([text], rng.randrange(200, 400)))
        assert len(pieces) > 3
        assert [i for piece in pieces for i in byte_level.encode_chunk(piece)] == list(byte_level.encode_chunk(text))


def test_the_cuts_do_not_depend_on_how_text_arrives():
    text = prose(2000) + "z" * 40_000
    blocks = [text[i : i + 777] for i in range(0, len(text), 777)]
    assert list(tokenizers.chunks(blocks)) == list(tokenizers.chunks([text]))


def test_an_exported_tokenizer_gives_the_same_ids(byte_level):
    theirs = tokenizers.from_spec(
        {"kind": "hf", "name": "x", "eot": byte_level.eot, "json": tokenizer_json(byte_level)}, ""
    )
    rng = random.Random(3)
    for text in [AWKWARD, prose(30, seed=9), *(any_text(rng) for _ in range(100))]:
        assert theirs.encode(text) == byte_level.encode(text)
    assert theirs.fingerprint == byte_level.fingerprint


@pytest.mark.parametrize(
    ("ours", "published"), [(tokenizers.GPT2_PATTERN, r50k_pat_str), (tokenizers.QWEN_PATTERN,) * 2]
)
def test_text_is_split_as_by_the_pattern_as_it_was_published(bpe, ours, published):
    bpe = tokenizers.from_spec(bpe.spec | {"pattern": ours}, "test")
    theirs = tiktoken.Encoding("theirs", pat_str=published, mergeable_ranks=bpe.ranks, special_tokens={})
    rng, parts = random.Random(4), [*AWKWARD, *AWKWARD.split(), *prose(3).split(), "  ", "\n\n", "'ll", "'s"]
    for _ in range(500):
        text = "".join(rng.choices(parts, k=30))
        assert bpe.encode(text) == theirs.encode_ordinary(text)


def test_gpt2_has_its_published_ids(gpt2):
    assert (gpt2.encode("Hello world"), gpt2.eot, gpt2.vocab_size) == ([15496, 995], 50256, 50257)


def test_an_encoding_that_cannot_be_downloaded_is_a_message(monkeypatch):
    def offline(name):
        raise ConnectionError("no route")

    monkeypatch.setattr("tiktoken.get_encoding", offline)
    with pytest.raises(UserError, match="cannot download cl100k_base"):
        tokenizers.named("cl100k_base")
