"""Converts our tokenizers to a Hugging Face tokenizer.json that gives the same ids.

export_hf.py and export_gguf.py call this.
"""

import json
import math
from typing import Any

from messages import UserError
from tokenizer import BPE, CHAR_OF_BYTE, GPT2_PATTERN, Characters, Pretrained, Tokenizer


def spelled(token: bytes) -> str:
    return "".join(CHAR_OF_BYTE[byte] for byte in token)


def last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """Returns the two parts that merge into a token: what is left of its bytes after every earlier merge."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        at = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], math.inf))
        if parts[at] + parts[at + 1] not in ranks:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the content of tokenizer.json. It starts each text with the token that sample.py starts a prompt with."""
    from tokenizers import Tokenizer as Theirs
    from tokenizers.processors import TemplateProcessing

    content = vocabulary_json(tokenizer)
    theirs = Theirs.from_str(json.dumps(content)) if "prefix" in tokenizer.spec else None
    if theirs is None or theirs.encode("").ids:
        return content
    start = (token_names(content)[tokenizer.prefix[0]], tokenizer.prefix[0])
    theirs.post_processor = TemplateProcessing([start[0], "$A"], special_tokens=[start])
    return json.loads(theirs.to_str())


def vocabulary_json(tokenizer: Tokenizer) -> dict[str, Any]:
    from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers
    from tokenizers import Tokenizer as Theirs

    if isinstance(tokenizer, Pretrained):
        return tokenizer.spec["json"]
    if not isinstance(tokenizer, BPE | Characters):
        raise UserError("this model was trained with --tokenizer none, and an export needs a tokenizer")
    spell = spelled if isinstance(tokenizer, BPE) else bytes.decode
    names = {i: name for name, i in tokenizer.markers.items()}
    special = {i: names.get(i, f"<|unused {i}|>") for i, token in enumerate(tokenizer.tokens) if not token}
    vocab = {special.get(i) or spell(token): i for i, token in enumerate(tokenizer.tokens)}
    if isinstance(tokenizer, BPE):
        parts = (last_merge(token, tokenizer.ranks) for token in tokenizer.ranks)
        merges = [(spelled(pair[0]), spelled(pair[1])) for pair in parts if len(pair) == 2]
        theirs = Theirs(models.BPE(vocab, merges, ignore_merges=True))  # as tiktoken: a word that is a token is one
        theirs.decoder = decoders.ByteLevel()
        theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        if tokenizer.spec["pattern"] != GPT2_PATTERN:
            # To Oniguruma, {1,3}+ is a repeat of a repeat, and $ is the end of any line.
            pattern = tokenizer.spec["pattern"].replace("{1,3}+", "{1,3}").replace("$", r"\z")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    else:
        theirs = Theirs(models.BPE(vocab, []))
        theirs.decoder = decoders.Fuse()
    theirs.add_special_tokens([AddedToken(name, special=True) for name in special.values()])
    return json.loads(theirs.to_str())


def token_names(content: dict[str, Any]) -> dict[int, str]:
    names = {i: name for name, i in content["model"]["vocab"].items()}
    return names | {token["id"]: token["content"] for token in content["added_tokens"]}
