"""Scores generated replies, both as metrics in evaluation (--metric) and as rewards in training (--reward).

A "spec" names a scoring function. It is `exact`, `contains`, `math`, or `FILE.py:NAME` for a function that the user
wrote. Rewards are added up, so the spec of a reward may end in `=WEIGHT`.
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
# The version of the built-in scorers' logic. A run that was saved under another version evaluates its best model again.
RULES_VERSION = 2


@dataclass(frozen=True)
class Spec:
    """A parsed value of --metric or --reward: the scoring function's name, its file, and its weight."""

    name: str
    file: Path | None = None  # None for a built-in scorer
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
    """Parses the values of a flag, without running any of the user's code. `flag` is used in error messages."""
    specs = [parse_spec(text, flag, has_weights) for text in texts]
    names = [spec.name for spec in specs]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"two values of {flag} have the same name, {name}; rename or remove one")
    return specs


@dataclass
class Reply:
    """A generated reply, with everything that is needed to score it."""

    # For the built-in scorers
    answer: str  # the reply's text after any thinking block
    accepted: list[str]  # the correct answers. If there are none, the built-in scorers give NaN
    choices: dict[str, str] = field(default_factory=dict)  # of a multiple-choice question, by label

    # For the user's functions
    text: str = ""  # the whole reply, without special tokens
    ids: list[int] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)  # the example's fields, including its `prompt`


def function_arguments(replies: list[Reply]) -> dict[str, Any]:
    """Returns the keyword arguments that TRL's GRPOTrainer passes to a reward function.

    Each is a list with an item for each reply. The items are copies, since the function may modify them.
    """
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
    """Applies a list of scoring functions, built in or written by the user, to replies."""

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
        """Returns each reply's score. Replies are often identical, so each distinct reply is scored only once."""
        known: dict[tuple, float] = {}
        scores = []
        for reply in replies:
            key = (reply.answer, tuple(reply.accepted), tuple(reply.choices.items()))
            if key not in known:
                known[key] = self.built_in_score(name, reply)
            scores.append(known[key])
        return scores

    def score(self, replies: list[Reply], global_step: int = 0, max_steps: int = 0) -> dict[str, list[float]]:
        """Returns, for each scoring function's name, every reply's unweighted score, or NaN if the reply has none.

        It raises ScoringFailed if a function fails. The user's functions get the two step counts in `trainer_state`.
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
