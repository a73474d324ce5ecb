"""Tokenizers, which turn text into ids and back: a BPE trained here, characters, tiktoken's, and Hugging Face's.

`encode` never turns text into a special token: a literal <|endoftext|> is encoded as its characters. "Markers" means
special tokens, after the key under which a stored tokenizer lists them.
"""

import base64
import hashlib
import json
import math
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from config import GPTConfig, UserError
from gptkiln.common import hub
from gptkiln.common.messages import first_line

# A pre-tokenizer pattern cuts text into words, and no token spans two of them. A BPE that is trained here uses Qwen's
# pattern, since Ollama assumes that one for every model of the Qwen3 architecture.
WHITESPACE_PATTERN = r"\s+(?!\S)|\s+"
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + WHITESPACE_PATTERN
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
    + WHITESPACE_PATTERN
)
GPT2_REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"  # a fixed commit needs no network once it is cached
MAX_VOCAB = 2**24

# Byte-level BPE files represent each byte as a printable character. A printable byte is represented by itself, and the
# other bytes by the characters from U+0100 upwards.
PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
OTHER_BYTES = [byte for byte in range(256) if byte not in PRINTABLE_BYTES]
CHAR_OF_BYTE = {byte: chr(byte) for byte in PRINTABLE_BYTES}
CHAR_OF_BYTE |= {byte: chr(256 + number) for number, byte in enumerate(OTHER_BYTES)}
BYTE_OF_CHAR = {char: byte for byte, char in CHAR_OF_BYTE.items()}

CHUNK_CHARS = (
    16_384  # characters to encode at once. tiktoken's regex overflows its stack on a long enough run of spaces.
)
# No token spans these places: before a space that follows a word, or a line end or comma that follows a letter.
TOKEN_BOUNDARY = re.compile(r"(?<=\S) |(?<=[^\W_])[\n,\u3002\uff0c]")
MAX_CACHED_WORDS = 2**18
SPACE_AFTER_WORD = re.compile(r" (?<=[!-~] )")  # a space that follows a visible ASCII character


def chunks(blocks: Iterable[str], size: int = CHUNK_CHARS) -> Iterator[str]:
    """Cuts a text, which arrives in `blocks`, into chunks of up to `size` characters that can be encoded separately.

    Where the cuts fall does not depend on the sizes of the blocks.
    """
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > size:
            boundary = TOKEN_BOUNDARY.search(text, start + size // 2, start + size)
            end = boundary.start() if boundary else start + size
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def without_surrogates(text: str) -> str:
    """Replaces each lone UTF-16 surrogate, which cannot be stored as UTF-8, with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Tokenizer:
    """The base class of all tokenizers.

    `spec` describes the tokenizer in plain JSON, and is all that a prepared folder or a checkpoint stores of it.
    """

    tokens: Sequence[bytes]  # each id's text; empty for a special token
    # Whether generation does token healing: it removes a trailing space from the prompt, so that the model can generate
    # the space and the next word as one token.
    heals_prompts = True

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.name: str = spec["name"]
        self.eot: int | None = spec["eot"]  # the end-of-text token, which precedes each document
        self.stops: list[int] = spec.get("stops", [] if self.eot is None else [self.eot])  # the ids that end a sample
        self.prefix: list[int] = spec.get("prefix", [])  # the ids that start any prompt, such as a BOS
        self.chat_template: str | None = spec.get("chat_template")
        # The variables, such as bos_token, that chat templates use.
        self.named_tokens: dict[str, str] = spec.get("named_tokens", {})

        # The special tokens' ids, by name. Only chat.py ever turns such a name in a text into its id.
        end_of_text = {} if self.eot is None else {"<|endoftext|>": self.eot}
        self.markers: dict[str, int] = end_of_text | spec.get("markers", {})

    def encode_chunk(self, text: str) -> np.ndarray:
        """Encodes the first chunk of a text. See `chunks`."""
        raise NotImplementedError

    def encode_later_chunk(self, text: str) -> np.ndarray:
        """Encodes a chunk that is not the first of its text."""
        return self.encode_chunk(text)

    def encode_chunks(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """Yields the ids of each chunk of one text."""
        for number, text in enumerate(pieces):
            yield self.encode_chunk(text) if number == 0 else self.encode_later_chunk(text)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for chunk_ids in self.encode_chunks(chunks([without_surrogates(text)])):
            ids += chunk_ids.tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.tokens[i] for i in ids).decode(errors="replace")

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @property
    def added_ids(self) -> set[int]:
        """The ids of the special tokens, and of any other token added after training, such as Qwen3's <think>."""
        added = (self.spec.get("json") or {}).get("added_tokens", [])
        return {*self.markers.values(), *(token["id"] for token in added)}

    def extends(self, other: "Tokenizer") -> bool:
        """Whether this is the same tokenizer as the other, apart from special tokens added at its end."""
        shared = other.vocab_size
        return self.tokens[:shared] == other.tokens and not any(self.tokens[shared:])

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The length in bytes of each id's text, for computing bits per byte. It is 0 where the text is not known."""
        return np.array([0 if self.name == "none" else len(token) for token in self.tokens])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary. It is equal for two tokenizers whose ids mean the same text."""
        return hashlib.sha256(b"\xff\xfe".join(self.tokens)).hexdigest()[:16]


class BPE(Tokenizer):
    """A byte-level BPE, run by tiktoken: one trained here, GPT-2's, or another of tiktoken's encodings."""

    def __init__(self, spec: dict[str, Any]) -> None:
        import tiktoken

        super().__init__(spec)
        self.tokens = [base64.b64decode(token) for token in spec["tokens"]] + [b""] * len(spec.get("markers", {}))
        self.ranks = {token: rank for rank, token in enumerate(self.tokens) if token}
        if any(bytes([byte]) not in self.ranks for byte in range(256)):
            raise ValueError("a byte has no token")

        # This special token is never produced. It is here for speed: with no special token at all, tiktoken would
        # search for special tokens at every character.
        special = {"<|endoftext|>": len(self.tokens)}
        # The look-ahead in WHITESPACE_PATTERN makes tiktoken try each alternative in turn. Grouping the other
        # alternatives into one gives the same matches, faster.
        words, has_spaces, _ = spec["pattern"].rpartition(f"|{WHITESPACE_PATTERN}")
        pattern = f"(?:{words})|{WHITESPACE_PATTERN}" if has_spaces else spec["pattern"]
        self.encoding = tiktoken.Encoding(
            self.name, pat_str=pattern, mergeable_ranks=self.ranks, special_tokens=special
        )

    def encode_chunk(self, text: str) -> np.ndarray:
        return self.encoding.encode_to_numpy(text, disallowed_special=())


class Characters(Tokenizer):
    """A tokenizer with one id for each character."""

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.tokens = [char.encode() for char in spec["chars"]] + [b""] * len(self.markers)
        codes = [ord(char) for char in spec["chars"]]
        self.ids = np.full(max(codes) + 2, -1, np.int32)  # by code point; the last entry serves all higher ones
        self.ids[codes] = range(len(codes))

    def encode_chunk(self, text: str) -> np.ndarray:
        ids = self.ids.take(np.frombuffer(text.encode("utf-32-le"), np.uint32), mode="clip")
        if (ids < 0).any():
            char = text[int(ids.argmin())]
            raise UserError(f"the char vocabulary has no {char!r} (U+{ord(char):04X}); leave it out of the text")
        return ids


class WordCache(dict[str, bytes]):
    """A cache of each word's ids, as the bytes of uint32s, which join much faster than lists.

    A word that is not in the cache is encoded when it is looked up.
    """

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self.encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = array("I", self.encode(word)).tobytes()
        if len(self) >= MAX_CACHED_WORDS:
            self.clear()
        if len(word) < 64:  # a longer word is unlikely to occur again
            self[word] = ids
        return ids


class Pretrained(Tokenizer):
    """A Hugging Face model's tokenizer.json, run by `tokenizers`."""

    def __init__(self, spec: dict[str, Any]) -> None:
        import tokenizers

        super().__init__(spec)
        self.hf_tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec["json"]))
        self.hf_tokenizer.no_truncation()
        self.hf_tokenizer.no_padding()
        # Despite its name, this option makes the names of special tokens encode as plain text.
        self.hf_tokenizer.encode_special_tokens = True

        # The special tokens that the tokenizer puts before any text, such as a BOS
        probe = self.hf_tokenizer.encode("a")
        self.prefix = probe.ids[: probe.special_tokens_mask.index(0)] or self.prefix

        byte_level = "ByteLevel" in json.dumps(spec["json"]["decoder"])
        if not byte_level and not spec["json"]["model"].get("byte_fallback"):
            raise ValueError("it is neither a byte-level BPE nor one with byte fallback")
        vocab = self.hf_tokenizer.get_vocab()
        if max(vocab.values()) >= MAX_VOCAB:
            raise ValueError("its ids are out of range")

        added = self.hf_tokenizer.get_added_tokens_decoder()
        self.markers = {token.content: i for i, token in added.items() if token.special}
        tokens = [b""] * (max(vocab.values()) + 1)
        for token, i in vocab.items():
            if i in added and added[i].special:
                continue
            # An added token is literal text, unless "has_added_spaces" says to decode it like any other token.
            if i in added and not spec.get("has_added_spaces"):
                tokens[i] = token.encode()
            elif byte_level:
                tokens[i] = bytes(BYTE_OF_CHAR[char] for char in token)
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", token):  # SentencePiece's notation for one byte
                tokens[i] = bytes.fromhex(token[3:5])
            else:
                tokens[i] = token.replace("\u2581", " ").encode()  # SentencePiece writes a space as U+2581
        self.tokens = tokens

    @cached_property
    def with_special_tokens(self) -> Any:
        """The tokenizer as transformers runs it, in which a special token's name becomes that token."""
        return type(self.hf_tokenizer).from_str(self.hf_tokenizer.to_str())

    def encode_whole(self, text: str) -> list[int]:
        """Encodes a text in one call, turning the names of special tokens into those tokens."""
        return self.with_special_tokens.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @cached_property
    def word_caches(self) -> tuple[WordCache, WordCache] | None:
        """Two caches: one for a text's first word, and one for the words that follow a space.

        This is None if a word's ids may depend on its neighbours, since words cannot then be encoded separately.
        """
        test_words = ["It's", "one,", " two.", "\n3 4a", "caf\u00e9s", "of", "the", "end\n"]
        ids_word_by_word = [i for word in test_words for i in self.encode_whole(" " + word)]
        every_token = b"\0".join([*self.tokens, *map(str.encode, self.markers)]).decode("latin-1")
        added = self.hf_tokenizer.get_added_tokens_decoder().values()
        if (
            SPACE_AFTER_WORD.search(every_token)
            or any(token.rstrip for token in added)
            or self.encode_whole("So " + " ".join(test_words)) != self.encode_whole("So") + ids_word_by_word
        ):
            return None
        return WordCache(self.encode_whole), WordCache(lambda word: self.encode_whole(" " + word))

    def encode_by_word(self, text: str) -> array:
        """Returns the same ids as `encode_whole`, several times faster, since most words are already in the cache."""
        if not self.word_caches:
            return array("I", self.encode_whole(text))
        first_words, later_words = self.word_caches
        first, *others = SPACE_AFTER_WORD.split(text)
        return array("I", first_words[first] + b"".join(map(later_words.__getitem__, others)))

    def encode_chunk(self, text: str) -> np.ndarray:
        # Only the batch methods of `tokenizers` release the GIL.
        return np.array(self.hf_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)

    @cached_property
    def dummy_prefix_length(self) -> int:
        """The number of ids that a NUL encodes to, if the tokenizer has a dummy prefix, and otherwise 0.

        A dummy prefix is the space that SentencePiece tokenizers, such as Llama 2's, put before every text.
        """
        nul = self.encode_chunk("\0")
        return len(nul) if self.decode(nul).startswith(" ") else 0

    def encode_later_chunk(self, text: str) -> np.ndarray:
        if not self.dummy_prefix_length:
            return self.encode_chunk(text)
        # A chunk from the middle of a text must not get the dummy prefix. So a NUL is put first, the space goes before
        # the NUL, and the ids of both are dropped.
        return self.encode_chunk("\0" + text)[self.dummy_prefix_length :]


def with_listed_tokens(tokenizer_json: dict[str, Any], tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """Returns a tokenizer.json with the tokens that tokenizer_config.json lists in `added_tokens_decoder`.

    As in transformers, they are added in the order of their ids, and their flags replace those in tokenizer.json.
    """
    import tokenizers

    try:
        listed = [{"id": int(i)} | token for i, token in (tokenizer_config.get("added_tokens_decoder") or {}).items()]
        known = {token["id"]: token for token in tokenizer_json.get("added_tokens", [])}
        new = [token for token in listed if token != known.get(token["id"])]
        if not new:
            return tokenizer_json

        hf_tokenizer = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json))
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        additions = []
        for token in sorted(new, key=lambda token: token["id"]):
            token_flags = {flag: token[flag] for flag in flags if flag in token}
            additions.append(tokenizers.AddedToken(token["content"], **token_flags))
        hf_tokenizer.add_tokens(additions)
        return tokenizer_json | {"added_tokens": json.loads(hf_tokenizer.to_str())["added_tokens"]}
    except Exception as error:  # `tokenizers` raises plain Exception
        raise UserError(f"the model's tokenizer files are damaged ({first_line(error)}); get them again") from None


class Numbers(Tokenizer):
    """A placeholder for `--tokenizer none`, when the real tokenizer is not available. An id's text is its number."""

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        if spec["vocab_size"] > MAX_VOCAB:
            raise ValueError("its vocabulary is out of range")
        self.tokens = [b" %d" % i for i in range(spec["vocab_size"])]

    def encode(self, text: str) -> list[int]:
        if not all(re.fullmatch(r"[0-9]{1,9}", word) and int(word) < self.vocab_size for word in text.split()):
            raise UserError(f"this model has no tokenizer, so its text is ids below {self.vocab_size}, such as '1 5 9'")
        return [int(word) for word in text.split()]

    def encode_chunk(self, text: str) -> np.ndarray:
        raise UserError("that data or model came with no tokenizer; choose another --tokenizer")


def from_spec(spec: Any, origin: object) -> Tokenizer:
    """Builds a tokenizer from its stored form. `origin` says where that came from, for an error message."""
    try:
        spec = json.loads(spec) if isinstance(spec, str) else spec
        tokenizer = {"bpe": BPE, "char": Characters, "hf": Pretrained, "none": Numbers}[spec["kind"]](spec)
        special = [*tokenizer.stops, *tokenizer.prefix, *tokenizer.markers.values(), tokenizer.eot or 0]
        if not all(isinstance(text, str) for text in (tokenizer.chat_template or "", *tokenizer.named_tokens.values())):
            raise ValueError("its chat template is not text")
        if not all(type(i) is int and 0 <= i < tokenizer.vocab_size for i in special):
            raise ValueError("a special token is outside the vocabulary")
    except Exception as error:  # `tokenizers` raises plain Exception
        raise UserError(f"the tokenizer in {origin} is damaged or not supported ({first_line(error)})") from None
    return tokenizer


def from_ranks(name: str, ranks: dict[bytes, int], eot: int, size: int, pattern: str = GPT2_PATTERN) -> BPE:
    """Builds a BPE from tiktoken's table of each token's bytes and its rank, which is its id."""
    tokens = [""] * size
    for token, rank in ranks.items():
        tokens[rank] = base64.b64encode(token).decode()
    return BPE({"kind": "bpe", "name": name, "eot": eot, "pattern": pattern, "tokens": tokens})


def from_chars(chars: Sequence[str], with_eot: bool) -> Characters:
    return Characters({"kind": "char", "name": "char", "eot": len(chars) if with_eot else None, "chars": [*chars]})


def from_size(vocab_size: int) -> Numbers:
    return Numbers({"kind": "none", "name": "none", "eot": None, "vocab_size": vocab_size})


def gpt2() -> BPE:
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks

    merges = hub.download("openai-community/gpt2", "merges.txt", GPT2_REVISION)
    vocab = hub.download("openai-community/gpt2", "vocab.json", GPT2_REVISION)
    ranks = data_gym_to_mergeable_bpe_ranks(str(merges), str(vocab))
    return from_ranks("gpt2", ranks, eot=50256, size=50257)


def named(name: str) -> BPE | None:
    """Returns the tiktoken encoding of this name, or None if there is none."""
    import tiktoken

    if name in ("gpt2", "r50k_base"):  # two names for one vocabulary
        return gpt2()
    if name not in tiktoken.list_encoding_names():
        return None
    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot download {name} ({first_line(error)}); check the network, or use bpe") from None
    return from_ranks(name, encoding._mergeable_ranks, encoding.eot_token, encoding.n_vocab, encoding._pat_str)


def default_vocabulary(chars: float) -> int:
    """Returns the vocabulary size for a text of this length: 512 for 150 kB, 1,024 for 1 MB, and at most 4,096.

    A small text would have too few examples of each token in a large vocabulary.
    """
    doublings = max(0, round(0.55 * math.log2(max(1, chars) / 200_000)))
    return min(GPTConfig.vocab_size, 512 * 2**doublings)


def train_bpe(sample: Iterable[str], vocab_size: int) -> BPE:
    """Trains a BPE. `tokenizers` learns the merges, and tiktoken, which is several times faster, applies them."""
    import tokenizers
    from tokenizers import pre_tokenizers

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    learner.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1, min_frequency=2, initial_alphabet=to_bytes.alphabet(), show_progress=False
    )
    # The trainer's time grows with the square of a word's length, and DNA or base64 is one long word.
    learner.train_from_iterator((piece for text in sample for piece in chunks([text], 1024)), trainer)
    ranks = {bytes(BYTE_OF_CHAR[char] for char in token): i for token, i in learner.get_vocab().items()}
    return from_ranks("bpe", ranks, eot=len(ranks), size=len(ranks) + 1, pattern=QWEN_PATTERN)
