"""Load a model from Python: a run's folder, a gptkiln or nanoGPT checkpoint, or a Hugging Face model or adapter.

lm = pretrained.load("out")
print(lm.generate("Once", max_new_tokens=40))
"""

from pathlib import Path

from gptkiln.common import flags
from gptkiln.common.options import ModelOptions
from gptkiln.inference.lm import LM
from gptkiln.weights import loading


def load(name: str | Path, device: str | None = None, dtype: str = "float32") -> LM:
    """Loads a model from a path or a hub id. `device` and `dtype` take the same values as sample.py's flags."""
    dtype = flags.checked({"dtype": str(dtype).removeprefix("torch.")}, "load()", ModelOptions)["dtype"]
    return LM(loading.load(name), device, dtype)
