"""The planner's checks and defaults for a run that learns from a reward."""

import shlex

from config import UserError
from dataset import SPLITS
from gptkiln.common.messages import program
from gptkiln.corpus.load import Data
from gptkiln.corpus.prompts import Prompts
from gptkiln.inference.scorer import parse_specs
from gptkiln.planning import presets
from gptkiln.planning.table import OPEN, Table

STEPS = 1000
SHARED_ROW = 256  # tokens. A row this long is always allowed, so that short replies share one copy of their prompt.
REPLY_TOKENS, MOST_REPLY_TOKENS = 64, 512  # where no answer says how long a reply should be, and the largest default


def prompts_of(table: Table, data: Data, split: str = "train") -> Prompts:
    return Prompts(data, split, table.shape.block_size, table.cfg.reply_tokens or 0)


def check(table: Table, data: Data | None, has_model: bool) -> None:
    cfg = table.cfg
    specs = cfg.reward or []
    files = [spec for spec in parse_specs(specs, "--reward", has_weights=True) if spec.file]
    if files and table["reward"].source not in ("flag", "config"):
        again = ["--out_dir", cfg.out_dir, "--resume"] if table["reward"].source == "saved" else ["..."]
        command = shlex.join([*program("train"), *again, *(word for spec in specs for word in ("--reward", spec))])
        raise UserError(
            f"a reward's file is code, so it runs only if you name it yourself. If you trust it:\n{command}"
        )
    if not has_model:
        raise UserError("--reward improves a model that sometimes gets it right; name one with --init_from")
    if cfg.teacher or cfg.memorize or cfg.mix or cfg.samples_per_prompt < 2:
        raise UserError("--reward compares 2 or more --samples_per_prompt, and takes no --teacher, --memorize or --mix")
    if data and (data.is_pairs or not data.masks):
        raise UserError(f"--reward needs conversations or prompts, and {data.path} has neither; try --format prompts")
    if data and len(files) < len(specs) and not Prompts(data, "train").longest_answer:
        raise UserError(f"the records of {data.path} have no answers to compare with; name theirs with --reply_field")


def fill(table: Table, data: Data, context: int) -> None:
    """`context` is the model's."""
    cfg, splits = table.cfg, [Prompts(data, split) for split in SPLITS]
    wanted = min(MOST_REPLY_TOKENS, 2 * max(prompts.longest_answer for prompts in splits))
    if cfg.reward != ["exact"]:  # a good reply may then be longer than the answer
        wanted = max(REPLY_TOKENS, wanted)
    room = context - max(int((prompts.reply_starts - prompts.starts).max()) for prompts in splits)
    table.fill("to suit the answers and the context", reply_tokens=max(1, min(wanted, max(room, context // 4))))
    recipe = presets.REWARD_WITH_LORA if cfg.lora_rank else presets.REWARD
    table.fill("for a reward", (*OPEN, "preset"), **presets.REWARD_WITH_MUON if cfg.optimizer == "muon" else recipe)
