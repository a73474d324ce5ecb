#!/usr/bin/env bash
# Follows the README in new environments with no constraints and no test packages: from a clone, a git URL and a wheel.
# Pinned versions would hide what a newcomer gets.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

new_environment() {
  rm -rf "$scratch/env"
  "$system_python" -m venv "$scratch/env"
}

system_python=$(command -v "${PYTHON:-python3}")
export PATH="$scratch/env/bin:$PATH" PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
git clone --quiet "$project" "$scratch/clone"
cd "$scratch/clone"

echo "== From a clone: the README's first commands as they stand, then its export"
new_environment
awk '/^```sh/ { inside = 1; next } inside && /^```/ { exit } inside' README.md > "$scratch/first.sh"
grep -E '^(pip install safetensors|python convert\.py)' README.md >> "$scratch/first.sh"
bash -eux "$scratch/first.sh"
test -s my-model/model.safetensors

echo "== From a git URL"
pip install "git+file://$scratch/clone"
mkdir "$scratch/from-git"
(cd "$scratch/from-git" && gptkiln train --max_iters 20 --eval_iters 2 && gptkiln sample --max_new_tokens 20)

echo "== From a wheel, with every extra"
pip wheel --no-deps --wheel-dir "$scratch/wheel" .
new_environment
pip install "$(echo "$scratch"/wheel/*.whl)[formats,models,plot,wandb,mlflow]"
mkdir "$scratch/elsewhere"
cd "$scratch/elsewhere"
set -x
gptkiln --version
gptkiln train --max_iters 20 --eval_iters 2
torchrun --nproc_per_node=2 --master_addr=127.0.0.1 --no-python gptkiln train --resume --max_iters 22
gptkiln sample --prompt "def parse(" --max_new_tokens 20
gptkiln plot out
gptkiln convert out --to hf --out my-model
gptkiln convert out --to gguf --out my-model.gguf
test -s my-model/model.safetensors -a -s my-model.gguf
