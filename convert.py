"""Export a model.

python convert.py out --to hf --out my-model          # a folder for transformers, whatever model.py computes
python convert.py out --to gguf --out my-model.gguf   # for llama.cpp and Ollama; --quantize q8_0 makes it smaller
python convert.py out --to peft --out my-adapter      # a LoRA run's adapter alone
"""

from gptkiln.common import flags
from gptkiln.common.options import ConvertOptions

if __name__ == "__main__":
    flags.handle_help_early(__doc__, ConvertOptions)

from pathlib import Path

from config import UserError
from gptkiln.common.messages import command, shell_join
from gptkiln.weights import export_code, export_gguf, export_hf, export_peft, loading
from gptkiln.weights.checkpoint import Checkpoint
from gptkiln.weights.families import NotStock


def check_options(options: ConvertOptions) -> None:
    if not (options.to and options.out):
        raise UserError("say what to write, as in: --to hf --out my-model, or --to gguf --out my-model.gguf")
    if options.quantize and options.to == "peft":
        raise UserError("an adapter is written in float32, so --quantize is for --to gguf or --to hf")
    if options.quantize == "q8_0" and options.to == "hf":
        raise UserError("--quantize q8_0 is for --to gguf")


def export(saved: Checkpoint, options: ConvertOptions) -> None:
    """Writes the loaded checkpoint in the format that --to names."""
    out = Path(str(options.out))
    export_code.check_logits_are_as_saved(saved)
    if options.to == "hf":
        export_hf.to_hf(saved, out, options.quantize)
    elif options.to == "gguf":
        export_gguf.to_gguf(saved, out, options.quantize)
    else:
        export_peft.to_peft(saved, out)


def advice_for_changed_code(saved: Checkpoint, options: ConvertOptions) -> str:
    """Returns advice on how to export a model with the code that trained it.

    `saved.code` is the folder in which the training run kept a copy of its scripts. That code is never run
    automatically, because the folder may have come from anyone.
    """
    if saved.code is None:
        return "Put back the model.py that trained it."
    if not export_code.supports_code_export(saved.code):
        return f"Make model.py compute what {saved.code / 'model.py'} does."
    arguments = [
        "python",
        str(saved.code / "convert.py"),
        options.model,
        "--to",
        str(options.to),
        "--out",
        str(options.out),
    ]
    if options.quantize:
        arguments += ["--quantize", options.quantize]
    return f"Export it with its own code: {shell_join(arguments)}"


def main(argv: list[str] | None = None) -> None:
    with command():
        options = ConvertOptions(**flags.parse(argv, __doc__, ConvertOptions))
        check_options(options)
        saved = loading.open_model(options.model)
        try:
            export(saved, options)
        except NotStock as reason:  # no standard architecture, such as Llama, gives this model's logits
            raise UserError(f"{reason}.\nUse --to hf, which exports such a model with its own code.") from None
        except export_code.CodeHasChanged:
            advice = advice_for_changed_code(saved, options)
            raise UserError(f"the model's code has changed since {options.model} was trained.\n{advice}") from None
        print(options.out)


if __name__ == "__main__":
    main()
