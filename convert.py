"""Export a model.

python convert.py out --to hf --out my-model          # a folder for transformers
python convert.py out --to gguf --out my-model.gguf   # for llama.cpp and Ollama; --quantize q8_0 makes it smaller
python convert.py out --to peft --out my-adapter      # a LoRA run's adapter alone
"""

from gptkiln.common import flags
from gptkiln.common.options import ConvertOptions

if __name__ == "__main__":
    flags.answer_early(__doc__, ConvertOptions)

from pathlib import Path

from config import UserError
from gptkiln.common.messages import command
from gptkiln.device.hf_model import HFConfig
from gptkiln.weights import export_gguf, export_hf, loading


def main(argv: list[str] | None = None) -> None:
    with command():
        options = ConvertOptions(**flags.parse(argv, __doc__, ConvertOptions))
        if not (options.to and options.out):
            raise UserError("say what to write, as in: --to hf --out my-model, or --to gguf --out my-model.gguf")
        if options.quantize and (options.to == "peft" or (options.to, options.quantize) == ("hf", "q8_0")):
            raise UserError(f"--quantize {options.quantize} is for --to gguf")
        saved, out = loading.open_model(options.model), Path(options.out)
        if options.to == "gguf" and isinstance(saved.config, HFConfig):
            raise UserError("for this model, export it --to hf, and run llama.cpp's convert_hf_to_gguf.py on that")
        if options.to == "peft":
            export_hf.to_peft(saved, out)
        else:
            (export_hf.to_hf if options.to == "hf" else export_gguf.to_gguf)(saved, out, options.quantize)
        print(options.out)


if __name__ == "__main__":
    main()
