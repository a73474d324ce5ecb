"""Converts a gptkiln tokenizer to a Hugging Face tokenizer.json that gives the same ids.

A gptkiln tokenizer's `spec` is its JSON description, its `markers` map the names of special tokens to their ids, and
its `prefix` has the ids that start every prompt, such as BOS.
"""

import json
import math
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors
from tokenizers import Tokenizer as HFTokenizer

from config import UserError
from gptkiln.corpus.tokenizer import BPE, CHAR_OF_BYTE, GPT2_PATTERN, Characters, Pretrained, Tokenizer


def byte_level_name(token: bytes) -> str:
    """Returns a token as a byte-level BPE's file writes it, with one printable character for each byte."""
    return "".join(CHAR_OF_BYTE[byte] for byte in token)


def last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """Returns the two parts that BPE merges to form a token, by applying the earlier merges to the token's bytes."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        best_pair = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], math.inf))
        if parts[best_pair] + parts[best_pair + 1] not in ranks:
            break
        parts[best_pair : best_pair + 2] = [parts[best_pair] + parts[best_pair + 1]]
    return parts


def hf_bpe(tokenizer: BPE, vocab: dict[str, int]) -> HFTokenizer:
    """Converts a BPE tokenizer. gptkiln stores only the rank of each token, so the list of merges is reconstructed."""
    merges = []
    for token in tokenizer.ranks:
        parts = last_merge(token, tokenizer.ranks)
        if len(parts) == 2:
            merges.append((byte_level_name(parts[0]), byte_level_name(parts[1])))

    # As in tiktoken, a word that is a token gets that token, whatever the merges would make of it.
    hf_tokenizer = HFTokenizer(models.BPE(vocab, merges, ignore_merges=True))
    hf_tokenizer.decoder = decoders.ByteLevel()
    if tokenizer.spec["pattern"] == GPT2_PATTERN:
        hf_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        # To the library's regex engine, Oniguruma, {1,3}+ is a repeat of a repeat, and $ is the end of any line.
        pattern = tokenizer.spec["pattern"].replace("{1,3}+", "{1,3}").replace("$", r"\z")
        to_words = pre_tokenizers.Split(Regex(pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        hf_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([to_words, to_bytes])
    return hf_tokenizer


def vocabulary_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the content of tokenizer.json, without the step that puts a BOS token before a prompt."""
    if isinstance(tokenizer, Pretrained):
        return tokenizer.spec["json"]
    if not isinstance(tokenizer, BPE | Characters):
        raise UserError("this model was trained with --tokenizer none, and an export needs a tokenizer")

    special_token_names = {i: name for name, i in tokenizer.markers.items()}
    vocab = {}
    special_tokens = []
    for i, token in enumerate(tokenizer.tokens):
        if not token:  # a special token decodes to nothing
            name = special_token_names.get(i, f"<|unused {i}|>")
            special_tokens.append(AddedToken(name, special=True))
        elif isinstance(tokenizer, BPE):
            name = byte_level_name(token)
        else:
            name = token.decode()
        vocab[name] = i

    if isinstance(tokenizer, BPE):
        hf_tokenizer = hf_bpe(tokenizer, vocab)
    else:
        hf_tokenizer = HFTokenizer(models.BPE(vocab, []))
        hf_tokenizer.decoder = decoders.Fuse()
    hf_tokenizer.add_special_tokens(special_tokens)
    return json.loads(hf_tokenizer.to_str())


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the content of tokenizer.json. It starts each text with the token that sample.py starts a prompt with."""
    content = vocabulary_json(tokenizer)
    if "prefix" not in tokenizer.spec:
        return content
    hf_tokenizer = HFTokenizer.from_str(json.dumps(content))
    if hf_tokenizer.encode("").ids:  # the tokenizer already adds a BOS token
        return content

    bos_id = tokenizer.prefix[0]
    bos = token_names(content)[bos_id]
    hf_tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, bos_id)])
    return json.loads(hf_tokenizer.to_str())


def token_names(content: dict[str, Any]) -> dict[int, str]:
    """Returns the name of each id in a tokenizer.json."""
    names = {i: name for name, i in content["model"]["vocab"].items()}
    return names | {token["id"]: token["content"] for token in content["added_tokens"]}
