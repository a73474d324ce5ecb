"""The flags of train.py: the fields of config.py, and a few options of its own. This file does not import torch."""

from config import GPTConfig, Settings, TrainingConfig
from gptkiln.common import flags
from gptkiln.common.options import TrainOptions
from gptkiln.planning import presets

CLASSES = (TrainOptions, GPTConfig, TrainingConfig)


def handle_help_early(description: str | None) -> None:
    """Handles --help and --version, and refuses an unknown flag, before the slow import of torch."""
    flags.handle_help_early(description, *CLASSES, epilog=presets.HELP)


def parse(argv: list[str] | None, description: str | None = None) -> Settings:
    return flags.parse(argv, description, *CLASSES, epilog=presets.HELP)


def from_keywords(keywords: Settings) -> Settings:
    """Checks the keyword arguments of `train.fit`, and returns them as `parse` would return the same flags."""
    if isinstance(keywords.get("resume"), bool):  # the --resume flag takes a string: "True", "False" or "auto"
        keywords = keywords | {"resume": str(keywords["resume"])}
    return flags.checked(keywords, "fit()", *CLASSES)
