"""Models that run in transformers, against transformers and PEFT themselves."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from chat_support import animal_chats, turns, write_chats
from forked import fork
from hf_model_support import FAMILIES, VOCABULARY, chat_tokenizer, loaded, published
from safetensors.torch import load_file
from support import assert_same_run, losses, prose, refused, rows, run, write

import pretrained
import train as script
from config import GPTConfig, TrainingConfig
from dataset import Batch
from gptkiln.common import flags, hub
from gptkiln.device import hf_model, model_checks
from gptkiln.device.distributed import Ranks
from gptkiln.inference.decoder import decoder_for
from gptkiln.planning import train_flags
from gptkiln.training.driver import plan_run
from gptkiln.training.trackers import read_log
from gptkiln.weights import dtype_trial, families, import_hf, loading, lora

RUN = ["--device", "cpu", "--dtype", "float32", "--batch_size", 2, "--log_interval", 1, "--sample_tokens", 2]
REFUSED_BY_PEFT = ["unseen: falcon_h1"]  # which takes no adapter on the output of a Mamba layer
TRAIN, VAL = animal_chats(24), animal_chats(7, seed=1)
IDS = torch.randint(3, VOCABULARY, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    made = {}

    def base(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("base")
            theirs, data = published(name, folder / "hf"), folder / "data"
            files = write_chats(folder / "a.jsonl", TRAIN), "--val", write_chats(folder / "b.jsonl", VAL)
            run("prepare", *files, "--tokenizer", folder / "hf", "--out", data)
            line = [*RUN, "--init_from", folder / "hf", "--data", data, "--anchor", 0]
            made[name] = SimpleNamespace(name=name, theirs=theirs, path=folder / "hf", data=data, line=line)
        return made[name]

    return base


@pytest.fixture(params=FAMILIES)
def base(bases, request):
    return bases(request.param)


def loss_alone(theirs, conversations):
    """transformers' mean loss on the replies, with each conversation run by itself."""
    tokenizer, found = chat_tokenizer(), []

    def ids_of(messages, **more):
        return tokenizer.apply_chat_template(messages, **more)["input_ids"]

    for messages in conversations:
        ids = torch.tensor(ids_of(messages))
        each = F.cross_entropy(theirs(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")
        for n in range(1, len(messages), 2):
            found.append(
                each[len(ids_of(messages[:n], add_generation_prompt=True)) - 1 : len(ids_of(messages[: n + 1])) - 2]
            )
    return torch.cat(found).mean()


def test_the_validation_loss_is_that_of_each_conversation_alone_and_both_exports_have_the_trained_logits(base):
    notices = run("train", *base.line, "--max_iters", 3, "--learning_rate", 3e-3, "--block_size", 256).stderr
    assert notices.count("runs in transformers, so edits to model.py do not reach it") == 1
    first = read_log(Path("out/training_log.csv"), from_step=0)[0]["val_loss"]
    assert first == pytest.approx(loss_alone(base.theirs, VAL).item(), rel=2e-6)
    assert run("convert", "out", "--to", "hf", "--out", "whole").stderr == ""  # only training's user can act on that
    whole, ours = loaded("whole"), json.loads(run("eval", "--data", base.data, "--json").stdout)["loss"]
    assert ours < first - 0.05 and ours == pytest.approx(loss_alone(whole, VAL).item(), rel=1e-5)
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (base.path, "whole"))
    in_tower = [name for name in before if "vis" in name]
    assert before.keys() == after.keys() and bool(in_tower) == ("tower" in base.name)
    assert all(torch.equal(before[name], after[name]) for name in in_tower)

    run("train", *base.line, "--max_iters", 3, "--learning_rate", 1e-2, "--lora_rank", 2, "--out_dir", "lora")
    run("convert", "lora", "--to", "peft", "--out", "adapter"), run("convert", "lora", "--to", "hf", "--out", "merged")
    trained = pretrained.load("lora").model()(IDS)[0]
    assert model_checks.differs(base.theirs(input_ids=IDS).logits, trained, 0.01)
    assert not model_checks.differs(loaded("merged")(input_ids=IDS).logits, trained, 1e-5)
    if base.name not in REFUSED_BY_PEFT:
        adapted = peft.PeftModel.from_pretrained(loaded(base.path), "adapter")
        assert not model_checks.differs(adapted(input_ids=IDS).logits, trained, 1e-5)
    assert not model_checks.differs(pretrained.load("adapter").model()(IDS)[0], trained, 1e-5)


@torch.no_grad()
def test_a_model_can_be_tried_in_16_bits_with_its_weights_read_as_they_are_needed(base):
    saved = loading.load(base.path)
    cpu = torch.device("cpu")
    assert not model_checks.differs(saved.streaming_model(cpu)(IDS)[0], base.theirs(input_ids=IDS).logits, 1e-5)
    assert dtype_trial.problem_in_training(saved, cpu, torch.float16, is_frozen=False) is None
    assert dtype_trial.problem_in_export(saved, torch.float16) is None


def state_of(*line):
    given = flags.parse([*map(str, line)], "", *train_flags.CLASSES)
    return script.set_up(plan_run(given, Ranks()), Ranks())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("base", [name for name in FAMILIES if name not in REFUSED_BY_PEFT], indirect=True)
def test_loras_gradients_are_pefts(base):
    state = state_of(*base.line, "--lora_rank", 3, "--block_size", 256, "--loss_chunk", 16, "--recompute")
    model, names = state.model, state.model.hf_tensor_names()
    factors = {name: p for name, p in model.named_parameters() if p.requires_grad}
    layers = {name: names[name.rpartition(".")[0] + ".weight"].removesuffix(".weight") for name in factors}
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    in_blocks = {x for x, m in base.theirs.named_modules() if isinstance(m, kinds) and (".layers." in x or ".h." in x)}
    assert {*layers.values()} == {name for name in in_blocks if "vis" not in name}
    config = peft.LoraConfig(r=3, lora_alpha=6, target_modules=[*layers.values()])
    theirs = peft.get_peft_model(loaded(base.path), config).eval()
    pairs = [
        (p, theirs.get_parameter(f"base_model.model.{layers[x]}.{x[-6:]}.default.weight")) for x, p in factors.items()
    ]
    for mine, other in pairs:
        other.data = mine.detach().normal_(0, 0.2).clone()

    val = state.sequences("val")
    total, count = state.loss_function(model, Batch(*torch.from_numpy(val.at(val.evenly_spaced(99)))))
    (total / count).backward(), loss_alone(theirs, VAL).backward()
    assert not any(model_checks.differs(mine.grad, other.grad, 2e-4) for mine, other in pairs)


def test_greedy_text_is_generates_alone_and_in_a_batch(base):
    lm, tokenizer, prompts = pretrained.load(base.path), chat_tokenizer(), ["The", prose(2), "Her sister sold", "The"]
    expected = []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        written = base.theirs.generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, ids.size(1) :]
        expected.append(tokenizer.decode(written, skip_special_tokens=True).rstrip("\ufffd"))
    together = lm.generate(prompts, temperature=0, max_new_tokens=12)
    alone = [lm.generate(prompt, temperature=0, max_new_tokens=12) for prompt in prompts]
    assert [text.rstrip("\ufffd") for text in together + alone] == expected * 2
    assert decoder_for(lm.model(), 4, 32, ragged=True).uses_cache


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_merges_dora_into_a_model_that_runs_in_transformers(base):
    if base.name in REFUSED_BY_PEFT:
        pytest.skip("PEFT takes no adapter for this model")
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    layers = [name for name, x in base.theirs.named_modules() if isinstance(x, kinds) and "vis" not in name]
    theirs = peft.get_peft_model(loaded(base.path), peft.LoraConfig(use_dora=True, target_modules=layers[:3])).eval()
    for p in theirs.parameters():
        p.data += 0.2 * torch.randn_like(p) * p.requires_grad
    theirs.save_pretrained("adapter")
    ours = pretrained.load("adapter").model()(IDS)[0]
    assert not model_checks.differs(ours, theirs(input_ids=IDS).logits, 1e-4)
    assert model_checks.differs(ours, base.theirs(input_ids=IDS).logits, 1e-3)


@pytest.mark.parametrize("more", [[], ["--lora_rank", 2]], ids=["whole", "lora"])
def test_a_run_that_dies_resumes_to_the_bit(base, more, monkeypatch):
    line, real = [*base.line, *more, "--max_iters", 4, "--save_interval", 2, "--eval_interval", 4], script.update
    run("train", *line, "--out_dir", "unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script, "update", lambda state, batch: (1 / (4 - state.progress.step), real(state, batch))[1])
        run("train", *line)
    assert "resuming after step 2" in run("train", "--resume").stderr
    assert_same_run("out", "unbroken")


@pytest.mark.parametrize(
    ("name", "head", "packs"),
    [
        ("gemma3", "plain", True),
        ("gemma4", "processed", True),
        ("granite", "processed", True),
        ("lfm2", "plain", False),
        ("qwen3.5 with a tower", "plain", False),
    ],
)
def test_what_a_model_allows_is_found_by_trying_it(bases, name, head, packs):
    model = pretrained.load(bases(name).path).model()
    assert (model.head_kind, model.keeps_packed_apart) == (head, packs)


def test_a_model_whose_head_cannot_be_run_apart_gives_its_own_logits(bases, monkeypatch):
    base = bases("granite")
    monkeypatch.setattr(hf_model, "HiddenOnlyOutput", None)
    assert pretrained.load(base.path).model().head_kind == "inseparable"
    run("train", *base.line, "--max_iters", 2)
    first = read_log(Path("out/training_log.csv"), from_step=0)[0]["val_loss"]
    assert first == pytest.approx(loss_alone(base.theirs, VAL).item(), rel=2e-6)


@pytest.mark.parametrize("kind", ["text", "pairs", "memorize"])
def test_a_model_that_is_ours_too_trains_the_same_by_either_route(kind, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", ("llama", FAMILIES["phi3"][1]))
    published("llama", "hf")
    pairs = [{"prompt": f"Question {number}", "chosen": "Yes.", "rejected": "No, never."} for number in range(30)]
    source = {
        "text": write("a.txt", prose(300)),
        "pairs": write("a.jsonl", "\n".join(map(json.dumps, pairs))),
        "memorize": write_chats("b.jsonl", TRAIN[:6]),
    }[kind]
    run("prepare", source, "--tokenizer", "hf")
    line = [*RUN, "--init_from", "hf", "--max_iters", 4, "--learning_rate", 1e-3, "--memorize", kind == "memorize"]
    run("train", *line, "--out_dir", "ours")
    assert type(pretrained.load("ours").config) is GPTConfig
    monkeypatch.delitem(families.ARCHITECTURES, "llama")
    assert "in transformers" in run("train", *line).stderr
    assert dict(losses("out")) == pytest.approx(dict(losses("ours")), rel=1e-4)
    assert rows("out")[-1]["drift"] == pytest.approx(rows("ours")[-1]["drift"], rel=1e-2)


def test_two_ranks_train_as_one_does(bases):
    line = [*bases("gemma4").line, "--max_iters", 3, "--target_batch", 4, "--learning_rate", 1e-3]
    run("train", *line, "--out_dir", "one")
    assert fork("train", *line, ranks=2).returncode == 0
    assert dict(losses("out")) == pytest.approx(dict(losses("one")), rel=1e-4)


def test_lora_names_the_matrices_that_it_leaves_out(bases):
    assert "mlp.experts.down_proj" in run("train", *bases("experts").line, "--lora_rank", 2, "--max_iters", 1).stderr
    assert lora.left_out(pretrained.load(bases("phi3").path).model()) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_leaves_out_and_names_a_layer_whose_weight_the_model_reads_without_calling_it(monkeypatch):
    shape = dict(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=2, state_size=4, eos_token_id=2)
    monkeypatch.setitem(FAMILIES, "mamba", ("mamba", shape))
    published("mamba", "hf")
    run("prepare", write("a.txt", prose(100)), "--tokenizer", "hf")
    notices = run("train", *RUN, "--init_from", "hf", "--lora_rank", 2, "--block_size", 8, "--max_iters", 2).stderr
    assert "mixer.dt_proj" in notices
    run("train", "--resume", "--max_iters", 3)
    updates = {name: change["B"] for name, change in pretrained.load("out/latest.pt").saved.changes.items()}
    assert {name.split(".")[-2] for name in updates} == {"in_proj", "x_proj", "out_proj"}
    assert all(update.any() for update in updates.values())


@torch.no_grad()
@pytest.mark.parametrize("lengths", [[13], [13, 13], [20, 20], [19, 14, 11]], ids=str)
def test_decoding_past_longropes_switch_gives_each_sequence_the_logits_of_the_uncached_model(lengths, monkeypatch):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[8.0] * 4)
    shape = FAMILIES["phi3"][1] | dict(original_max_position_embeddings=16, rope_parameters=rope)
    monkeypatch.setitem(FAMILIES, "longrope", ("phi3", shape))
    theirs = published("longrope", "hf")
    ids = torch.randint(3, VOCABULARY, (len(lengths), 32), generator=torch.Generator().manual_seed(0))
    decoder = decoder_for(pretrained.load("hf").model(), len(lengths), 32, ragged=len(set(lengths)) > 1)
    found = decoder.prefill(ids[:, : max(lengths)], lengths)
    for step in range(9):
        for row, length in enumerate(lengths):
            expected = theirs(input_ids=ids[row : row + 1, : length + step], use_cache=False).logits[0, -1]
            assert not model_checks.differs(found[row], expected, 1e-4), (step, row)
        found = decoder.advance(ids[range(len(lengths)), [length + step for length in lengths]])
    assert decoder.past.get_seq_length() == max(lengths) + 9


def with_config(path, **changes):
    shutil.copytree(path, "hf", dirs_exist_ok=True)
    write("hf/config.json", json.dumps(json.loads(Path(path, "config.json").read_text()) | changes))


def test_code_in_a_models_folder_and_kernels_that_it_names_are_never_run(bases):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    kernel = dict.fromkeys(["_attn_implementation", "attn_implementation", "experts_implementation"], "someone/kernel")
    with_config(bases("experts").path, auto_map=classes, **kernel)
    for name in ("own.py", "custom_generate/generate.py"):
        write(f"hf/{name}", "open('planted', 'w')")
    assert pretrained.load("hf").model().whole.config._attn_implementation == "sdpa"
    with_config(bases("experts").path, auto_map=classes, model_type="own")
    assert "never run" in refused("sample", "--model", "hf") and not Path("planted").exists()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gemma3_text", "quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": "vit"}, "not a causal language model"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_its_weights_are_fetched(config, words, monkeypatch):
    asked = []
    write("cache/config.json", json.dumps(config))
    monkeypatch.setattr(hub, "download_model", lambda repo, files, revision: (asked.extend(files), Path("cache"))[1])
    assert words in refused("train", "--init_from", "someone/model")
    assert "config.json" in asked and not any("safetensors" in name for name in asked)


def test_only_training_says_that_model_py_is_not_used_and_its_flops_are_counted(bases):
    base = bases("gemma3")
    assert "edits to model.py do not reach it" in run("train", *base.line, "--max_iters", 1).stderr
    assert json.loads(Path("out/result.json").read_text())["flops"] > 0
    (notice,) = run("sample", "--model", base.path, "--max_new_tokens", 2, "--dtype", "float32").stderr.splitlines()
    assert notice.endswith("tokens/s")


def test_what_does_not_apply_gets_a_message(bases, monkeypatch):
    base = bases("gemma3")
    assert "convert_hf_to_gguf.py" in refused("convert", base.path, "--to", "gguf", "--out", "a.gguf")
    assert "dropout is a setting of model.py" in refused("train", *base.line, "--dropout", 0.1)
    assert "context, 256" in refused("train", *base.line, "--block_size", 512)
    with_config(base.path, num_hidden_layers=3, layer_types=["full_attention"] * 3)
    assert "lacks tensor model.layers.2" in refused("sample", "--model", "hf")
    report = run("train", *base.line, "--dry_run").stdout
    settings = {line.split()[0] for line in report.split("\n\n")[0].splitlines()[1:]}
    assert "init_from" in settings and settings <= {*vars(GPTConfig()), *vars(TrainingConfig())}  # each is a flag
    assert "embed_tokens" in report
    assert report.splitlines()[-1].startswith("memory: ")  # a new model's predicted loss would follow
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.20.0")
    advice = "transformers 5.20.0 is too old for this: pip install 'transformers>=5.27,<6'"
    assert advice in refused("sample", "--model", base.path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers" in refused("sample", "--model", base.path)


def test_a_run_of_spaces_that_is_an_added_token_is_decoded_as_spaces():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "\u2581": 1}, [], byte_fallback=True))
    inner.normalizer, inner.decoder = (
        tokenizers.normalizers.Replace(" ", "\u2581"),
        tokenizers.decoders.Replace("\u2581", " "),
    )
    inner.add_tokens(["\u2581\u2581"])
    ours = import_hf.hf_tokenizer(write("hf/tokenizer.json", inner.to_str()))
    assert ours.decode([0, 2, 0]) == inner.decode([0, 2, 0]) == "a  a"


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_base_model_gains_chat_tokens_and_loses_a_token_that_it_has_no_embedding_for(bases, name):
    shutil.copytree(bases(name).path, "hf")
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained("hf")
    assert pretrained.load("hf").tokenizer.vocab_size == VOCABULARY < len(tokenizer)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        write(f"hf/{name}", Path("hf", name).read_text().replace("<|im_", "<|other_"))
    Path("hf/chat_template.jinja").unlink()
    run("prepare", write_chats("a.jsonl", [turns(f"{n}?", "Yes.") for n in range(20)]), "--tokenizer", "hf")
    run("train", *RUN, "--init_from", "hf", "--lora_rank", 2, "--max_iters", 2)
    run("convert", "out", "--to", "hf", "--out", "merged")
    logits = loaded("merged")(input_ids=IDS).logits
    assert logits.size(-1) == VOCABULARY + 2 and not model_checks.differs(
        logits, pretrained.load("out").model()(IDS)[0], 1e-5
    )
