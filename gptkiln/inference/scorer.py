"""Scores replies, for evaluation and for training alike.

A score is named by a spec: `exact`, `contains`, `math`, or `FILE.py:NAME` for a function of the user's. Where scores
are added up, a spec may end in `=WEIGHT`.
"""

import copy
import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from config import UserError
from gptkiln.inference import answers
from gptkiln.inference.math_verifier import MathVerifier
from gptkiln.inference.user_functions import ScoringFailed, UserFile

BUILT_IN = ("exact", "contains", "math")
RULES_VERSION = 2  # of the built-in scorers. A run that was scored by other rules evaluates its best model again.


@dataclass(frozen=True)
class Spec:
    name: str
    file: Path | None = None  # None for a built-in one
    weight: float = 1.0


def parse_spec(text: str, flag: str, has_weights: bool) -> Spec:
    file, _, last_part = text.rpartition(":")
    name, equals, weight_text = last_part.partition("=")
    is_valid = file.endswith(".py") and name.isidentifier() if file else name in BUILT_IN
    if not is_valid:
        raise UserError(f"{flag} is {text!r:.60}; it must be {', '.join(BUILT_IN)} or FILE.py:FUNCTION")
    if file and not Path(file).is_file():
        raise UserError(f"there is no {file}; correct {flag}")
    if equals and not has_weights:
        raise UserError(f"{flag} takes no weight, since each is reported by itself; leave out ={weight_text}")

    try:
        weight = float(weight_text) if equals else 1.0
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise UserError(f"{flag} is {text!r:.60}; its weight must be a number, as in {name}=0.5")
    return Spec(name, Path(file) if file else None, weight)


def parse_specs(texts: list[str], flag: str, has_weights: bool = False) -> list[Spec]:
    """Checks the values of a flag, which is named for the messages. This runs none of the user's code."""
    specs = [parse_spec(text, flag, has_weights) for text in texts]
    names = [spec.name for spec in specs]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"two values of {flag} have the same name, {name}; rename or remove one")
    return specs


@dataclass
class Reply:
    """What a model wrote, with all that is needed to score it."""

    # For the built-in scorers
    answer: str  # the text that follows any thinking
    accepted: list[str]  # any of these is right. Without one, the reply gets no built-in score.
    choices: dict[str, str] = field(default_factory=dict)  # of a multiple-choice question, by label

    # For the user's functions
    text: str = ""  # the whole reply, without special tokens
    ids: list[int] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)  # its `prompt`, as text or messages, and the other fields


def function_arguments(replies: list[Reply]) -> dict[str, Any]:
    """Returns the lists that TRL passes to a function. They are copies, since the function may change them."""
    completions: list[Any] = []
    for reply in replies:
        is_text = isinstance(reply.record["prompt"], str)
        completions.append(reply.text if is_text else [{"role": "assistant", "content": reply.text}])

    names = dict.fromkeys(name for reply in replies for name in reply.record)
    columns = {name: [copy.deepcopy(reply.record.get(name)) for reply in replies] for name in names}
    prompts = columns.pop("prompt")
    return columns | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(reply.ids) for reply in replies],
    }


class Scorer:
    def __init__(self, specs: list[Spec]) -> None:
        """Runs the user's files, so a mistake in one shows before any reply is generated."""
        self.specs = specs
        self.math = MathVerifier() if any(spec.name == "math" and not spec.file for spec in specs) else None
        self.files: dict[Path, UserFile] = {}
        for spec in specs:
            if spec.file:
                if spec.file not in self.files:
                    self.files[spec.file] = UserFile(spec.file)
                self.files[spec.file].function(spec.name)

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each of the user's files, by its name."""
        return {path.name: hashlib.sha256(file.source).hexdigest() for path, file in self.files.items()}

    def keep_sources(self, folder: Path) -> None:
        """Writes a copy of each of the user's files, with its hash in its name."""
        for path, file in self.files.items():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{hashlib.sha256(file.source).hexdigest()[:12]}-{path.name}").write_bytes(file.source)

    def built_in_score(self, name: str, reply: Reply) -> float:
        if not reply.accepted:
            return math.nan
        accepted = [answers.after_thinking(text) for text in reply.accepted]
        if name == "exact":
            return float(answers.exact(reply.answer, accepted))
        if name == "contains":
            return float(answers.contains(reply.answer, accepted, reply.choices))
        assert self.math
        try:
            return float(self.math.is_right(reply.answer, accepted))
        except UserError as error:
            raise ScoringFailed(str(error)) from None

    def built_in_scores(self, name: str, replies: list[Reply]) -> list[float]:
        """Replies to one prompt are often the same, so each distinct one is scored once."""
        known: dict[tuple, float] = {}
        scores = []
        for reply in replies:
            key = (reply.answer, tuple(reply.accepted), tuple(reply.choices.items()))
            if key not in known:
                known[key] = self.built_in_score(name, reply)
            scores.append(known[key])
        return scores

    def score(self, replies: list[Reply], global_step: int = 0, max_steps: int = 0) -> dict[str, list[float]]:
        """Returns, by name, each reply's unweighted score, or NaN where it has none. It raises ScoringFailed.

        The two step counts are passed to the user's functions in `trainer_state`.
        """
        scores = {}
        for spec in self.specs:
            if spec.file and replies:
                arguments = function_arguments(replies)
                arguments["trainer_state"] = SimpleNamespace(global_step=global_step, max_steps=max_steps)
                scores[spec.name] = self.files[spec.file].call(spec.name, arguments)
            else:
                scores[spec.name] = self.built_in_scores(spec.name, replies)
        return scores
