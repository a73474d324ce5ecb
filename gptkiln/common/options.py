"""Each command's own flags, as dataclasses. Unlike the settings in config.py, they are not saved with a run.

flags.py makes --help from this source: the comment beside a field is that flag's help, and a comment on a line of its
own is a heading. In a field's metadata, "positional" makes it a positional argument, and "bare" is the value that the
flag gets when it is given without one. A record is one JSON object or table row of an input file.
"""

from dataclasses import dataclass, field
from typing import Literal

from config import Precision, TrainingConfig


def unescaped(text: str) -> str:
    """Turns the two characters that a shell passes for \\n or \\t into a real newline or tab."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


@dataclass
class TrainOptions:
    """The flags of train.py that choose where its settings come from, and whether it resumes a run."""

    preset: list[str] = field(default_factory=list)  # named settings, which --help lists; repeat the flag to stack them
    config: str | None = None  # a JSON or TOML file of settings, such as a run's config.json
    resume: str | None = field(default=None, metadata={"bare": "true"})  # continue --out_dir; `auto`: if it has a run
    resume_from_checkpoint: str | None = None  # continue this run folder or checkpoint file
    dry_run: bool = False  # print the plan and its reasons; it builds and times no model, and writes nothing

    # For other trainers' commands
    switch_iters: int | None = None  # does nothing; accepted so that Blockwise LR's commands run


@dataclass
class SweepOptions:
    """The flags of sweep.py. An arm is one variant of the settings, which is compared with the baseline."""

    # The sweep
    vary: list[str] = field(default_factory=list)  # FIELD=V1,V2,... or preset=A,B+C; repeat the flag for a grid
    arm: list[str] = field(default_factory=list)  # "FLAGS" of one change, to compare with a baseline; repeatable
    seeds: int = 1  # runs of each combination, with seeds that count up from --seed
    jobs: int | None = None  # runs at a time; default: one for each GPU, or one on a CPU


@dataclass
class ReadOptions:
    """Options for reading input files, which prepare.py, sample.py and eval.py share."""

    # Reading text
    text_field: str | None = None  # the field, column or dotted path that has the text; default: `text` or `content`
    separator: str | None = None  # splits each text into documents; \n and \t are understood
    encoding: str = "utf-8"  # of the input files: cp1252, latin-1, utf-16, or any that Python knows
    encoding_errors: Literal["strict", "replace", "ignore"] = "strict"  # what to do with bytes that do not decode
    template: str | None = None  # makes each record's text, or its prompt, from several fields: "{title}\n{body}"
    tsv_quotes: bool | None = None  # whether quotes in a .tsv file enclose cells; default: decided from the file
    prompt_field: str | None = None  # for conversations: the field, column or dotted path that has the user's message
    reply_field: str | None = None  # and the one that has the reply


@dataclass
class PrepareOptions(ReadOptions):
    """The flags of prepare.py."""

    # What to prepare
    sources: list[str] = field(default_factory=list, metadata={"positional": True})  # files, folders, globs, corpora
    out: str | None = None  # the folder to write; default: data/NAME, after the first source
    tokenizer: str = "bpe"  # bpe (trained here), char, gpt2, a tiktoken encoding, a prepared folder or a model's name
    vocab_size: int | None = None  # for bpe; default: from 512 to 4096, by the size of the text
    val_fraction: float | None = None  # held out for validation, and may be 0; default: 0.1, but at most about 20 MB
    max_tokens: int | None = None  # stop at this many tokens, both splits together
    workers: int | None = None  # threads or processes that encode; default: one for each core
    val: list[str] = field(default_factory=list)  # files to validate on, instead of holding text out; repeatable
    val_from: Literal["spread", "end"] = "spread"  # hold out evenly spaced parts of a long document, or its end
    format: Literal["auto", "text", "chat", "preference", "prompts"] = "auto"  # auto: decided from the records' fields
    system: str | None = None  # a system message for each conversation or prompt that has none
    named_splits: bool = (
        True  # take the splits from local files' names, such as train.jsonl and test.jsonl; False trains on all
    )
    shuffle: bool = True  # shuffle documents of under 1,000 characters; False keeps them in order
    seed: int = 0  # for that shuffle
    date: str | None = None  # YYYY-MM-DD, for a chat template that writes the date; default: when first prepared


@dataclass
class ModelOptions:
    """The flags that say which model to load, on which device and in which precision."""

    # The model
    model: str = TrainingConfig.out_dir  # a run, a checkpoint, a Hugging Face folder or a hub id
    device: str | None = None  # cuda, cuda:1, mps or cpu; default: the best one here
    dtype: Precision = "auto"  # of the weights; auto: float32, or bfloat16 on a GPU if that is lossless or needed


@dataclass
class Sampling:
    """The flags that control text generation."""

    # Sampling
    max_new_tokens: int = 300  # the most tokens in a sample
    num_samples: int = 1  # samples, decoded together as one batch
    temperature: float = 0.8  # below 1 gives more predictable text; 0 always takes the likeliest token
    top_k: int = 200  # keep the k likeliest tokens; 0 keeps all
    top_p: float = 1.0  # keep the fewest likeliest tokens whose probabilities add up to this
    min_p: float = 0.0  # drop tokens whose probability is below this fraction of the likeliest token's
    stop: list[str] = field(default_factory=list)  # end a sample before this text, such as '\n'; may be repeated
    stop_at_eot: bool = True  # end a sample where the model ends its document
    seed: int | None = None  # the same seed gives the same samples; default: new ones each time
    compile: bool = False  # torch.compile the decoding step: slower to start, faster for each token
    repetition_penalty: float = 1.0  # above 1, tokens that are already in the text become less likely


@dataclass
class SampleOptions(ReadOptions):
    """The flags of sample.py, besides those of `ModelOptions` and `Sampling`."""

    # What to generate
    prompt: str = ""  # the text to continue; FILE:path reads it from a file
    interactive: bool = False  # ask for prompts; Ctrl-C ends a reply, /reset a chat, Ctrl-D the program
    init_from: str | None = None  # accepted for nanoGPT's commands: `resume`, or another way to write --model
    chat: bool = False  # the prompt is a message to the model, which replies through its chat template
    system: str | None = None  # with --chat: a system message
    prompts: str | None = None  # a file of lines or of records: answer each, and print them as JSONL
    novelty: str | None = None  # prepared data: say how much of what was written is copied from its training split


@dataclass
class EvalOptions(ReadOptions):
    """The flags of eval.py, besides those of `ModelOptions`."""

    # What to score: one of --data, --text, --task and --questions
    data: str | None = None  # the whole validation split of this prepared data
    text: str | None = None  # this file or folder, read as prepare.py reads it, with a sliding window
    task: Literal["lambada", "hellaswag"] | None = None  # this benchmark, scored as lm-evaluation-harness does
    task_file: str | None = None  # the benchmark's published JSONL file; default: from the hub
    limit: int | None = None  # only this many examples, questions or pairs, or tokens of other data
    stride: int | None = None  # for --text: how far the window moves; default: half the context
    token_dtype: Literal["uint16", "uint32"] | None = None  # the type of the ids in a .bin file with no header
    json: bool = False  # print one JSON object
    block_size: int | None = None  # the window, in tokens; default: the model's context, up to 4,096
    questions: str | None = None  # a file of conversations: write each last reply greedily, and compare the two
    metric: list[str] = field(default_factory=list)  # for --questions: also report math, or FILE.py:NAME; repeatable
    max_new_tokens: int | None = None  # for --questions: the most tokens in a reply; default: to suit the answers
    against: str | None = None  # for --questions: a second model, such as the base, to put beside the first
    answers: str | None = None  # for --questions: a JSONL file to write each answer to


@dataclass
class ConvertOptions:
    """The flags of convert.py."""

    model: str = field(default=TrainingConfig.out_dir, metadata={"positional": True})  # a run, or any other model
    to: Literal["hf", "gguf", "peft"] | None = None  # for transformers, for llama.cpp, or a LoRA adapter for PEFT
    out: str | None = None  # the folder or file to write
    quantize: Literal["f32", "f16", "bf16", "q8_0"] | None = None  # default: the smallest that keeps the fine-tuning


@dataclass
class PlotOptions:
    """The flags of plot.py."""

    runs: list[str] = field(default_factory=list, metadata={"positional": True})  # run folders, or one sweep's
    out: str | None = None  # a .png, .svg or .pdf file; default: plot.png in the first run
    x: Literal["steps", "tokens", "time", "parameters", "flops"] = "steps"  # the horizontal axis
