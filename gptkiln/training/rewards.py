"""What --reward names: `exact`, `contains`, or a function of yours in TRL's form. grpo.py learns from their scores."""

import asyncio
import hashlib
import inspect
import json
import math
import sys
import traceback
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from config import TrainingConfig, UserError
from dataset import SPLITS
from gptkiln.common.messages import first_line
from gptkiln.corpus.load import Data
from gptkiln.corpus.prompts import BUILT_IN_REWARDS, Prompt, Prompts
from gptkiln.device.distributed import Ranks
from gptkiln.inference import questions

SHOWN_REPLIES = 4


class RewardFailed(UserError):
    """The run is saved, so that it can go on once the function is mended."""


@lru_cache(64)  # the replies of a group are often the same
def built_in_score(name: str, prompt: Prompt, text: str) -> float:
    return float(questions.judged_against_all(text, prompt.expected)[name]) if prompt.answers else math.nan


def failure(path: Path, error: BaseException) -> str:
    """Names the last line of the user's file that an error passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    line = error.lineno if isinstance(error, SyntaxError) and error.filename == str(path) else [None, *lines][-1]
    return f"{path}{f', line {line}' * bool(line)}: {type(error).__name__}: {first_line(error)}"


def run_file(path: Path, source: bytes) -> ModuleType:
    """Runs the very bytes that are kept with the run. As with a script, the file's folder is on the path."""
    module = sys.modules["gptkiln_reward"] = ModuleType("gptkiln_reward")
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UserError(failure(path, error)) from None
    return module


def scores_from(function: Callable[..., Any], name: str, path: Path, arguments: dict[str, Any]) -> list[float]:
    """Calls a function with those of the arguments that it takes. A score of None becomes NaN."""
    count, takes = len(arguments["completions"]), inspect.signature(function).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in takes.values()):
        arguments = {key: value for key, value in arguments.items() if key in takes}
    try:
        result = function(**arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except (Exception, SystemExit) as error:  # code that the model wrote may call exit()
        raise RewardFailed(f"the reward {name} failed at {failure(path, error)}") from None
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        wrong = f"{len(values)} values" if isinstance(values, list | tuple) else f"{result!r:.40}"
    else:
        values = [x.tolist() if hasattr(x, "tolist") else math.nan if x is None else x for x in values]
        if not (odd := [x for x in values if not isinstance(x, int | float) or abs(x) > 1e30]):
            return [float(x) for x in values]
        wrong = f"a list with {odd[0]!r:.40} in it"
    line = f", line {function.__code__.co_firstlineno}," if hasattr(function, "__code__") else ""
    raise RewardFailed(
        f"the reward {name} in {path}{line} returned {wrong}; it must return a number or None for each of the "
        f"{count} completions"
    )


class Rewards:
    def __init__(self, cfg: TrainingConfig, data: Data, context: int, ranks: Ranks) -> None:
        self.cfg, self.tokenizer, self.ranks = cfg, data.tokenizer, ranks
        self.prompts = {split: Prompts(data, split, context, cfg.reply_tokens or 0) for split in SPLITS}
        self.functions: dict[str, tuple[Callable[..., Any], Path] | None] = {}  # by name; None for a built-in one
        self.sources: dict[Path, bytes] = {}
        self.examples = ""  # a few of the replies that were judged last, with their scores
        modules: dict[Path, ModuleType] = {}
        for spec in cfg.reward or []:
            file, _, name = spec.rpartition(":")
            self.functions[name] = None
            if spec not in BUILT_IN_REWARDS:
                if (path := Path(file)) not in modules:
                    self.sources[path] = path.read_bytes()
                    modules[path] = run_file(path, self.sources[path])
                if not callable(function := getattr(modules[path], name, None)):
                    raise UserError(f"{path} has no function {name}")
                self.functions[name] = function, path
        self.stops = set(data.tokenizer.stops)
        if not data.tokenizer.chat_template and None in self.functions.values():  # as for --questions, it is one line
            self.stops |= {i for i, token in enumerate(data.tokenizer.tokens) if b"\n" in token}

    @property
    def hashes(self) -> dict[str, str]:
        return {path.name: hashlib.sha256(source).hexdigest() for path, source in self.sources.items()}

    def keep_sources(self, folder: Path) -> None:
        for path, source in self.sources.items():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{hashlib.sha256(source).hexdigest()[:12]}-{path.name}").write_bytes(source)

    def scores(
        self, name: str, prompts: list[Prompt], replies: list[list[int]], texts: list[str], step: int
    ) -> list[float]:
        if not (named := self.functions[name]):
            return [built_in_score(name, prompt, text) for prompt, text in zip(prompts, texts, strict=True)]
        records = [json.loads(prompt.record) for prompt in prompts]  # anew, since the function may change them
        columns = {key: [record.get(key) for record in records] for key in self.prompts["train"].columns}
        asked = columns.pop("prompt")
        completions = [
            x if isinstance(to, str) else [{"role": "assistant", "content": x}]
            for x, to in zip(texts, asked, strict=True)
        ]
        state = SimpleNamespace(global_step=max(0, step - 1), max_steps=self.cfg.steps)
        own = dict(prompts=asked, completions=completions, completion_ids=[*map(list, replies)], trainer_state=state)
        return scores_from(named[0], name, named[1], columns | own)

    def judge(self, prompts: list[Prompt], replies: list[list[int]], step: int) -> tuple[Tensor, dict[str, float]]:
        """Returns each reply's reward, which is the sum of its scores, and for the log the means over all ranks."""
        texts, problem = [self.tokenizer.decode(reply) for reply in replies], None
        try:
            found = [self.scores(name, prompts, replies, texts, step) if replies else [] for name in self.functions]
        except UserError as error:
            problem = RewardFailed(str(error))
        if self.ranks.any(bool(problem))[0]:
            raise problem or RewardFailed("a reward failed on another rank")
        scores = torch.tensor(found, dtype=torch.float64)
        rewards = torch.where(scores.isnan().all(0), math.nan, scores.nansum(0))
        table = torch.stack([rewards, *scores, torch.tensor([len(reply) for reply in replies]).double()])
        sums, counts = self.ranks.sum(torch.stack([table.nansum(1), table.isfinite().sum(1).double()]))
        names = ["reward", *(f"reward_{name}" for name in self.functions), "reply_length"]
        self.examples = "\n".join(
            f"{prompt.question(self.tokenizer)!r:.200} -> {text!r}: {reward:g}"
            for prompt, text, reward in zip(prompts[:SHOWN_REPLIES], texts, rewards, strict=False)
        )
        return rewards, dict(zip(names, (sums / counts.clamp(min=1)).tolist(), strict=True))
