"""Models that run in transformers.

agreement   20 steps on real weights that model.py runs too, in model.py and in transformers
speed       LoRA beside PEFT, as in chat_tuning, with random weights at the shape of Gemma 3 270M
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import chat_tuning
from benchmarks.harness import ROOT, heading, ours, python
from gptkiln.training.trackers import read_log

BORROWING = "import sys, train; from gptkiln.weights import families; families.ARCHITECTURES.clear(); train.main()"
# SmolLM2's tokenizer and template stand in for Gemma's. Spare tokens fill the vocabulary, so that all of it is scored.
GEMMA_3_270M = """
import sys, torch, transformers
config = transformers.Gemma3TextConfig(
    vocab_size=262_144, hidden_size=640, intermediate_size=2048, num_hidden_layers=18, num_attention_heads=4,
    num_key_value_heads=1, head_dim=256, sliding_window=512, max_position_embeddings=32_768, eos_token_id=2,
)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[1])
import json, pathlib
content = json.loads((path := pathlib.Path(sys.argv[1], "tokenizer.json")).read_text())
content["model"]["vocab"] |= {f"spare{number}": number for number in range(len(tokenizer), config.vocab_size)}
path.write_text(json.dumps(content))
"""


def agreement(folder: Path, runs: int) -> None:
    chat_tuning.write_conversations(folder / "chats.jsonl", 40)
    cases = {
        chat_tuning.MODEL: (folder / "chats.jsonl", "--block_size 128"),
        "gpt2": (ROOT / "docs", "--block_size 32"),
    }
    for model, (source, more) in cases.items():
        heading(f"Every weight of {model}, for 20 steps in float32")
        ours("prepare", source, "--tokenizer", model, "--out", folder / "data")
        flags = (
            f"--max_iters 20 --batch_size 1 --dtype float32 --log_interval 1 --sample_tokens 0 --eval_iters 2 {more}"
        )
        line = [*flags.split(), "--eval_interval", 20, "--init_from", model, "--data", folder / "data", "--out_dir"]
        ours("train", *line, folder / "ours")
        assert "runs in transformers" in python("-c", BORROWING, *line, folder / "borrowed").output
        mine, theirs = (read_log(folder / name / "training_log.csv") for name in ("ours", "borrowed"))
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(mine, theirs, strict=True))
        print(f"  losses within {gap:.1e}; val_loss {mine[-1]['val_loss']:.6f}, {theirs[-1]['val_loss']:.6f}")


def speed(folder: Path, runs: int) -> None:
    python("-c", GEMMA_3_270M, folder / "gemma", chat_tuning.MODEL)
    chat_tuning.compare(folder / "gemma", conversations=24, runs=runs)


def main() -> None:
    parts = {"agreement": agreement, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), args.runs)


if __name__ == "__main__":
    main()
