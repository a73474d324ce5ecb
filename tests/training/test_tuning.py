"""Preference tuning, --memorize and its anchor, what a tune cost, and asking many questions at once."""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chat_support import ANIMALS, QWEN_3, animal_chats, turns, write_chats
from editing import edited, worked_edit
from forked import fork
from support import (
    ROOT,
    assert_same_run,
    call,
    every_architecture,
    losses,
    random_model,
    refused,
    rows,
    run,
    stored,
    write,
)

import pretrained
import sample
import train as script
from gptkiln.common import flags
from gptkiln.common.options import Sampling
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import from_spec
from gptkiln.device import runtime
from gptkiln.device.distributed import Ranks
from gptkiln.inference.decoder import Decoder
from gptkiln.inference.generate import new_tokens
from gptkiln.planning import train_flags
from gptkiln.training import anchor, verdict
from gptkiln.training.driver import plan_run
from gptkiln.training.objectives import dpo, memorize
from gptkiln.training.trackers import read_log
from gptkiln.weights import loading

QUIET = ["--device", "cpu", "--dtype", "float32", "--log_interval", 1, "--sample_tokens", 0]
FACTS = {f"Who sold {thing}?": [*ANIMALS.values()][number % 4] for number, thing in enumerate("abcdef")}


@pytest.fixture(scope="module")
def assistant(data, tmp_path_factory):
    """A tiny chat model, which knows what four animals say."""
    folder = tmp_path_factory.mktemp("assistant")
    run(
        "prepare", write_chats(folder / "chats.jsonl", animal_chats(200)), "--tokenizer", data, "--out", folder / "data"
    )
    size = "--n_layer 2 --n_head 2 --n_embed 32 --block_size 128 --batch_size 4 --max_iters 150 --eval_iters 1"
    run("train", *QUIET, *size.split(), "--dropout", 0, "--data", folder / "data", "--out_dir", folder / "model")
    return folder / "model"


def write_records(name, records):
    return write(name, "".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def pairs(assistant):
    """The chosen reply is in another form than the model has learnt. The replies differ in length."""
    records = [
        {"prompt": f"{1900 + year}: {animal}?", "chosen": f"{sound}!" * (1 + year % 2), "rejected": f"It says {sound}."}
        for year in range(10)
        for animal, sound in ANIMALS.items()
    ]
    run("prepare", write_records("pairs.jsonl", records), "--tokenizer", assistant)
    return ["--data", "pairs", "--init_from", assistant, *QUIET]


@pytest.fixture
def facts(assistant):
    run("prepare", write_chats("facts.jsonl", [turns(*fact) for fact in FACTS.items()]), "--tokenizer", assistant)
    return ["--data", "facts", "--init_from", assistant, *QUIET]


def read_result(out):
    return json.loads(Path(out, "result.json").read_text())


def state_of(*words):
    given = flags.parse([*map(str, words)], "", *train_flags.CLASSES)
    return script.set_up(plan_run(given, Ranks()), Ranks())


@every_architecture
def test_two_replies_that_share_a_prompt_in_one_row_get_the_logits_that_each_has_alone(architecture):
    model, ids = random_model(architecture), torch.randint(64, (1, 14), generator=torch.Generator().manual_seed(0))
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 7, 0, 1]])
    logits = model(ids, positions=positions)[0]
    for places in ([*range(7)], [0, 1, 2, *range(7, 12)], [12, 13]):
        torch.testing.assert_close(logits[:, places], model(ids[:, places])[0])


@every_architecture
@pytest.mark.parametrize("route", ["cached", "fixed shapes", "uncached"])
def test_prompts_of_unequal_length_decode_together_as_each_does_alone_even_past_the_context(architecture, route):
    def decoded(prompts):
        decoder = Decoder(model, len(prompts), 16, graphed=route == "fixed shapes", ragged=len(prompts) > 1)
        assert decoder.uses_cache
        decoder.uses_cache = route != "uncached"
        return [*zip(*new_tokens(decoder, prompts, 64, sampling, torch.Generator()), strict=True)]

    model, sampling = random_model(architecture), Sampling(temperature=0, max_new_tokens=10, repetition_penalty=1.3)
    for prompts in ([[5], [*range(20, 39)], [*range(1, 10)]], [[7, 8, 9], [7, 8, 9, 1, 2], [7, 8, 9, 3]]):
        assert decoded(prompts) == [decoded([prompt])[0] for prompt in prompts]


def test_generate_and_chat_take_a_list_and_give_one(assistant, monkeypatch):
    monkeypatch.setattr("gptkiln.inference.generate.MAX_BATCH_SIZE", 2)
    lm, greedy = pretrained.load(assistant, device="cpu"), dict(temperature=0, max_new_tokens=16)
    texts = ["It says ", "1", "1950: cow?\nIt"]
    assert lm.generate(texts, **greedy) == [lm.generate(text, **greedy) for text in texts] and lm.generate([]) == []
    history = turns("1950: cat?", "It says meow.", "1951: owl?")
    assert lm.chat(["1950: cow?", history, "1999: dog?"], **greedy) == [
        lm.chat(x, **greedy) for x in ("1950: cow?", history, "1999: dog?")
    ]
    assert lm.chat("1950: cow?", **greedy) == "It says moo."
    assert pretrained.load(assistant, dtype="bfloat16").model().head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff1950: cow?\r\n\r\n1977: cat?"),
        ("a.csv", "id;Question\n7;1950: cow?\n;\n8;1977: cat?\n"),
        ("a.jsonl", json.dumps({"messages": turns("1950: cow?", "wrong")}) + '\n{"text": "1977: cat?", "id": 8}'),
    ],
)
def test_a_file_of_prompts_is_answered_in_order_with_its_own_fields(assistant, name, content):
    printed = run(
        "sample", "--model", assistant, "--prompts", write(name, content), "--chat", "--temperature", 0
    ).stdout
    answers = [json.loads(line) for line in printed.splitlines()]
    assert [answer["generated"] for answer in answers] == ["It says moo.", "It says meow."]
    assert "1977: cat?" in answers[1].values() and (name == "a.txt" or int(answers[1]["id"]) == 8)


def test_mistakes_with_prompts_and_questions_are_messages(assistant, trained):
    line = ["--model", assistant, "--prompts"]
    assert "--prompt_field" in refused("sample", *line, write("a.jsonl", '{"id": 1}'))
    assert "needs --chat" in refused("sample", *line, write_chats("b.jsonl", [turns("a", "b", "c")]))
    assert "no chat template" in refused("sample", "--model", trained, "--prompts", write("c.txt", "a"), "--chat")
    assert "overwrite" in refused("eval", "--model", assistant, "--questions", "b.jsonl", "--answers", "b.jsonl")
    assert "are for --questions" in refused("eval", "--text", "c.txt", "--against", trained)


def reply_log_prob(model, template, question, reply):
    (example,) = template.examples(turns(question, reply))
    ids = torch.tensor(example.ids).long()
    log_probs = model(ids[None, :-1])[0][0, :, : template.tokenizer.vocab_size].log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[example.is_target[1:]].sum(), int(example.is_target.sum())


def test_questions_are_scored_beside_another_model_and_each_answer_is_written(assistant, facts):
    quiz = [("1950: cow?", "It says moo."), ("1951: cat?", "meow"), ("1952: dog?", "neigh"), ("1953: owl?", "hoot")]
    run("train", *facts, "--max_iters", 20, "--learning_rate", 5e-3)
    line = [
        "--questions",
        write_chats("quiz.jsonl", [turns(*x) for x in quiz]),
        "--model",
        assistant,
        "--against",
        "out",
    ]
    scores = json.loads(run("eval", *line, "--json", "--answers", "answers.jsonl").stdout)
    assert (scores["exact"], scores["contains"], scores["questions"]) == (0.25, 0.75, 4)
    lm = pretrained.load(assistant)
    sums, counts = zip(*(reply_log_prob(lm.model(), lm.template, *x) for x in quiz), strict=True)
    assert scores["loss"] == pytest.approx(-sum(sums).item() / sum(counts), rel=1e-4) != scores["against"]["loss"]
    third = json.loads(Path("answers.jsonl").read_text().splitlines()[2])
    assert (third["expected"], third["answer"], third["contains"]) == ("neigh", "It says woof.", False)
    assert third["against"]["answer"] and re.search(
        r"^contains +0.75 +[\d.]+$", run("eval", *line).stdout, re.MULTILINE
    )


def decoded_pairs(state, split="train"):
    """Each pair's question, chosen reply and rejected reply, from the stored tokens."""
    text = state.data.tokenizer.decode(state.data.splits[split].parts[0].tolist())
    found = re.findall(r"user\n(.*)\nassistant\n(.*)\n", text)
    return [(*chosen, rejected[1]) for chosen, rejected in zip(found[::2], found[1::2], strict=True)]


@pytest.mark.parametrize("more", ["--batch_size 1", "--batch_size 3 --loss_chunk 7", "--lora_rank 2 --batch_size 1"])
def test_dpos_loss_and_gradients_are_the_papers_however_the_pairs_are_split(assistant, pairs, more):
    state = state_of(*pairs, *more.split(), "--target_batch", 3, "--dpo_beta", 0.3, "--grad_clip", 0, "--max_iters", 9)
    reference, trained = pretrained.load(assistant), [p for p in state.model.parameters() if p.requires_grad]
    state.progress.step = 1
    torch.manual_seed(0)
    for p in trained:
        p.data += 0.02 * torch.randn_like(p)
    batch, every_pair, terms = state.sample_batch(), decoded_pairs(state), []
    for question, *replies in (every_pair[number // 2] for number in batch.examples.unique() if number % 2):
        ours, theirs = (
            [reply_log_prob(model, reference.template, question, reply)[0] for reply in replies]
            for model in (state.model, reference.model())
        )
        terms.append(-F.logsigmoid(0.3 * ((ours[0] - theirs[0].detach()) - (ours[1] - theirs[1].detach()))))
    expected, found = torch.stack(terms).mean(), []
    gradients = torch.autograd.grad(expected, trained)
    state.optimizer.step = lambda **_: found.extend(p.grad for p in trained)
    assert len(terms) > 3 and script.update(state, batch)[0].item() == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(found, list(gradients), atol=1e-4, rtol=1e-4)


def test_dpo_learns_the_preference_and_is_the_same_on_resuming_and_on_two_ranks(assistant, pairs):
    line = [*pairs, "--max_iters", 16, "--target_batch", 2, "--batch_size", 1, "--learning_rate", 1e-3]
    notices = run("train", *line, "--save_interval", 8, "--keep_checkpoints", 9).stderr
    first = read_log(Path("out/training_log.csv"), from_step=0)[0]
    assert first["val_loss"] == pytest.approx(math.log(2)) and rows("out")[-1]["val_reward_accuracy"] == 1
    assert "gained in 100% of the validation pairs" in notices
    before, after = (
        json.loads(run("eval", "--model", x, "--data", "pairs", "--json").stdout) for x in (assistant, "out")
    )
    assert (before["chosen_likelier"], before["pairs"]) == (0, 4) and after["chosen_likelier"] > 0
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000008.pt", "--out_dir", "again")
    assert_same_run("again", "out")
    result = fork("train", *line, "--out_dir", "ranks", ranks=2)
    assert result.returncode == 0, result.stderr
    assert dict(losses("ranks")) == pytest.approx(dict(losses("out")), abs=1e-4)


@pytest.mark.parametrize("more", [["--learning_rate", 2e-3], ["--lora_rank", 16, "--learning_rate", 7e-3]])
def test_memorizing_recalls_every_record_stops_there_and_resumes_exactly(assistant, facts, more):
    line = [*facts, *more, "--memorize", "--max_iters", 300, "--eval_interval", 10]
    notices = run("train", *line, "--save_interval", 10, "--keep_checkpoints", 99).stderr
    assert "recalled 6 of 6" in notices and rows("out")[-1]["step"] == stored("out/ckpt.pt")["figures"]["step"] < 300
    assert pretrained.load("out").chat([*FACTS], temperature=0) == [*FACTS.values()]
    run(
        "train",
        "--resume_from_checkpoint",
        "out/checkpoints/step_00000010.pt",
        "--out_dir",
        "again",
        "--max_iters",
        300,
    )
    assert_same_run("again", "out")
    assert "finished at step" in run("train", "--resume").stderr


def test_memorizing_stops_at_an_evaluation_that_is_made_up_on_resuming(facts, monkeypatch):
    monkeypatch.setattr(memorize.Memorize, "is_done", lambda self, row: "recalled" in row)
    quiz = write_chats("quiz.jsonl", [turns("Who sold a?", "moo")])
    line = [*facts, "--memorize", "--anchor", 0, "--max_iters", 4, "--eval_interval", 2]
    line += ["--questions", quiz, "--metric", "mine.py:f"]
    write("mine.py", "def f(trainer_state):\n    return [1 / (trainer_state.global_step - 2)]")
    assert "saved at step 2" in refused("train", *line)
    write("mine.py", "def f():\n    return [1]")
    run("train", *line, "--resume")
    assert [row["step"] for row in rows("out")] == [1, 2]


def test_the_divergence_over_every_token_is_kls_and_starts_at_zero(assistant, facts, monkeypatch):
    monkeypatch.setattr(anchor, "TOP_K", 10**6)
    state, base = state_of(*facts, "--memorize"), pretrained.load(assistant).model()
    assert state.anchor.divergence("anchor").item() == pytest.approx(0, abs=1e-4)
    state.model.final_norm.weight.data *= 0.2
    inputs, targets, positions = state.anchor.tensors["anchor rows"].unbind(1)
    ours, theirs = (
        x(inputs, positions=positions)[0][targets >= 0][:, :352].log_softmax(-1) for x in (state.model, base)
    )
    expected = F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()
    assert expected > 0.1 and state.anchor.divergence("anchor").item() == pytest.approx(expected, rel=1e-3)


def test_a_tune_says_what_it_cost_and_an_anchor_lowers_the_cost(assistant, facts):
    shutil.copytree(assistant.parent / "data", "data/animals")
    line = [*facts, "--max_iters", 40, "--eval_interval", 40, "--learning_rate", 2e-3, "--watch", "animals"]
    notices = run("train", *line).stderr
    assert "drift on built-in general questions:" in notices and "the loss on animals went from" in notices
    assert rows("out")[-1]["drift"] > verdict.LARGE_DRIFT  # which is for the user to judge, so it is no warning
    assert all(text.startswith("overfitting") or "worse" in text for text in read_result("out")["warnings"])
    scored = json.loads(run("eval", "--data", "animals", "--json").stdout)
    assert rows("out")[-1]["val_loss_animals"] == pytest.approx(scored["loss"], rel=1e-4)
    run("train", *line, "--anchor", 2, "--out_dir", "anchored")
    assert rows("anchored")[-1]["drift"] < rows("out")[-1]["drift"] / 2
    run("train", *line[:-2], "--out_dir", "unwatched")
    assert_same_run("unwatched", "out")


def test_the_epochs_that_a_tune_announces_do_not_count_padding(facts):
    assert ": 3.00 epochs over" in run("train", *facts, "--epochs", 3, "--batch_size", 1, "--dry_run").stdout


def test_a_flag_that_does_not_suit_the_data_or_the_model_is_a_message(data, trained, pairs, facts):
    for line, words in [
        (["--data", data, "--init_from", trained, "--memorize"], "conversations"),
        (["--data", data, "--init_from", trained, "--anchor", 1], "a model that can chat"),
        (["--data", "facts", "--memorize"], "--init_from"),
        (["--data", "pairs"], "--init_from"),
        ([*facts, "--dpo_beta", 0.5], "preference pairs"),
        ([*facts, "--watch", "pairs"], "preference pairs"),
        ([*pairs, "--dropout", 0.1], "--dropout"),
        (["--mix", "pairs=1", "--mix", "facts=1"], "cannot be mixed"),
    ]:
        assert words in refused("train", *line) and not Path("out").exists()
    run("train", *facts, "--max_iters", 1)
    assert "before it was tuned" in refused("train", "--resume", "--max_iters", 2, "--anchor", 2)


def test_a_model_that_can_think_is_asked_to_answer_at_once(assistant):
    tokenizer = chat.with_markers(loading.load_tokenizer(str(assistant)), ["<think>", "</think>"])
    assert chat.Template(tokenizer).empty_think_block == ""
    thinking = chat.Template(from_spec(tokenizer.spec | {"chat_template": QWEN_3}, "a test"))
    assert thinking.empty_think_block == "<think>\n\n</think>\n\n"


def test_a_sweep_does_not_rank_by_dpo_losses_that_are_on_other_scales(pairs):
    line = [*pairs, "--max_iters", 1, "--out_dir", "s", "--dry_run", "--vary"]
    assert "cannot rank" in refused("sweep", *line, "dpo_beta=0.1,0.5")
    assert len(run("sweep", *line, "learning_rate=1e-4,1e-3").stdout.splitlines()) == 2


def test_a_finished_run_of_memorizing_has_nothing_to_do_when_its_command_is_repeated(facts):
    line = [*facts, "--memorize", "--epochs", 400, "--eval_interval", 10, "--resume", "auto"]
    assert "recalled 6 of 6" in run("train", *line).stderr
    before = Path("out/latest.pt").read_bytes()
    assert "finished at step" in run("train", *line).stderr and Path("out/latest.pt").read_bytes() == before


def test_after_a_change_of_dpos_beta_the_best_loss_is_measured_again(pairs):
    run("train", *pairs, "--max_iters", 12, "--learning_rate", 3e-3, "--dpo_beta", 1)
    notices = run("train", "--resume", "--max_iters", 16, "--dpo_beta", 0.001).stderr
    assert "with the new settings" in notices and stored("out/ckpt.pt")["figures"]["step"] > 12
    assert rows("out")[-1]["val_loss"] > 0.6 > 2 * next(row for row in rows("out") if row["step"] == 12)["val_loss"]


def test_a_limit_on_pairs_counts_pairs(assistant, pairs):
    scores = (run("eval", "--model", assistant, "--data", "pairs", "--json", *more) for more in ([], ["--limit", 3]))
    assert [json.loads(score.stdout)["pairs"] for score in scores] == [4, 3]


def test_a_chat_prompt_that_ends_in_a_space_has_the_ids_of_training(assistant):
    lm, seen = pretrained.load(assistant), []
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '<|im_end|>' }}{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    lm.tokenizer = from_spec(lm.tokenizer.spec | {"chat_template": template}, "a test")
    lm.model().embed.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    lm.chat("1950: cow?", max_new_tokens=1)
    (example,) = lm.template.examples(turns("1950: cow?", "moo"))
    assert seen[-1] == example.ids[: example.is_target.argmax()].tolist()


def answered(*line):
    result = run("sample", *line, "--temperature", 0, "--max_new_tokens", 3)
    return [json.loads(text) for text in result.stdout.splitlines()], result.stderr


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", '{"turns": ["é1", "And?"]}\n{"turns": ["é2"]}', []),
        ("a.json", json.dumps({"canary": "x", "examples": [{"input": "é1"}, {"input": "é2"}]}), []),
        ("a.csv", "Frage;Nr\né1;1\né2;2\n".encode("cp1252"), ["--prompt_field", "Frage", "--encoding", "cp1252"]),
        ("a.jsonl", '{"a": "é", "b": 1}\n{"a": "é", "b": 2}', ["--template", "{a}{b}"]),
    ],
)
def test_prompts_are_read_in_other_shapes_and_with_the_reading_flags(assistant, name, content, flags):
    found, _ = answered("--model", assistant, "--prompts", write(name, content), *flags)
    expected = pretrained.load(assistant).generate(["é1", "é2"], temperature=0, max_new_tokens=3)
    assert [record["generated"] for record in found] == expected


def test_a_bad_prompt_is_reported_the_rest_are_answered_and_no_field_is_overwritten(assistant, monkeypatch):
    monkeypatch.setattr(sample, "PROMPTS_AT_A_TIME", 2)
    content = (
        '{"prompt": "a", "generated": true}\n{"prompt": "b"}\n{"prompt": " ", "id": 3}\n{"prompt": \n{"prompt": "e"}'
    )
    found, notices = answered("--model", assistant, "--prompts", write("a.jsonl", content))
    assert found[0]["generated"] is True and isinstance(found[0]["generated_2"], str)
    assert ["error" in record for record in found] == [False, False, True, True, False] and "generated" in found[4]
    assert "line 3 is not answered: it is one of the records with an empty prompt" in notices
    assert "line 4 is not answered: it is one of the records with broken JSON" in notices


def test_a_missing_field_spoils_one_prompt_and_without_chat_a_templates_text_is_continued_as_it_is(assistant):
    text = "<|im_start|>user\nHi"
    path = write_records("a.jsonl", [{"q": text}, {"id": 2}])
    found, _ = answered("--model", assistant, "--prompts", path, "--text_field", "q")
    assert found[0]["generated"] == pretrained.load(assistant).generate(text, temperature=0, max_new_tokens=3)
    assert "has no field 'q'" in found[1]["error"]


def test_ctrl_c_keeps_every_answer_that_was_finished(assistant, monkeypatch):
    line = ["--model", assistant, "--prompts", write("a.txt", "".join(f"{1900 + n}: cat?\n" for n in range(9)))]
    whole, advance, calls = answered(*line)[0], Decoder.prefill, []

    def interrupted(decoder, ids, lengths=None, shared=0):
        calls.append(ids)
        if len(calls) == 4:  # the first checks the cache
            raise KeyboardInterrupt
        return advance(decoder, ids, lengths, shared)

    monkeypatch.setattr("gptkiln.inference.generate.MAX_BATCH_SIZE", 3)
    monkeypatch.setattr(Decoder, "prefill", interrupted)
    result = call("sample", *line, "--temperature", 0, "--max_new_tokens", 3)
    found = [json.loads(text) for text in result.stdout.splitlines()]
    assert result.returncode == 130 and len(found) == 6 and found == [record for record in whole if record in found]


@pytest.mark.parametrize("sources", [["facts.jsonl", "--val", "f/val.jsonl"], ["f"]])
def test_memorizing_leaves_out_the_files_that_were_given_for_validation(assistant, facts, sources):
    write_chats("f/val.jsonl", [turns("Held out?", "Yes.")]), shutil.copy("facts.jsonl", "f")
    run("prepare", *sources, "--tokenizer", assistant, "--out", "data/facts")
    assert "of 6 conversations" in run("train", *facts, "--memorize", "--anchor", 0, "--max_iters", 2).stderr
    run("train", "--resume", "--max_iters", 3)


def test_advice_to_prepare_a_file_names_the_models_tokenizer(assistant):
    path = write_chats("chats.jsonl", animal_chats(20))
    for command, flag in (("train", "--init_from"), ("eval", "--model")):
        advice = shlex.split(refused(command, "--data", path, flag, assistant).partition("run: ")[2])
        assert advice[2:] == ["chats.jsonl", "--tokenizer", str(assistant)]


def test_a_timed_run_scores_only_the_pairs_that_it_reaches_and_the_rest_when_it_goes_on(assistant, pairs, monkeypatch):
    line = [*pairs, "--batch_size", 1, "--learning_rate", 1e-3]
    expected = state_of(*line).objective.tensors["margins"]
    shutil.copytree(assistant, "base")
    monkeypatch.setattr(dpo, "SHARE_OF_TIME", 0)  # so that time is up after the first step's pairs
    run("train", *line, "--init_from", "base", "--train_minutes", 1)
    references = stored("out/latest.pt")["training"]["references"]
    assert rows("out")[-1]["step"] == 1 and 0 < references["is scored"].sum() < len(expected) / 2

    run("train", *line, "--init_from", "base", "--train_minutes", 1, "--resume", "auto")
    assert rows("out")[-1]["step"] == 1
    Path("base").rename("moved")
    assert "no longer the model" in refused("train", "--resume", "--max_iters", 3)
    Path("moved").rename("base")
    run("train", "--resume", "--max_iters", 3)
    torch.testing.assert_close(stored("out/latest.pt")["training"]["references"]["margins"], expected)

    run("train", *line, "--init_from", "base", "--out_dir", "base", "--train_minutes", 1)
    run("train", "--out_dir", "base", "--resume", "--max_iters", 3)
    torch.testing.assert_close(stored("base/latest.pt")["training"]["references"]["margins"], expected)
    monkeypatch.setattr(dpo, "SHARE_OF_TIME", 1)  # and a batch that is longer than an epoch
    torch.testing.assert_close(
        state_of(*line, "--train_minutes", 1, "--batch_size", 30).objective.tensors["margins"], expected
    )


def test_a_pair_that_comes_twice_in_a_batch_has_the_loss_that_it_has_once(pairs):
    state = state_of(*pairs)
    rows = state.sequences("train")
    total, count = state.loss_function(state.model, runtime.on_device(rows.at(np.array([0, 1, 0])), state.device))
    assert (total / count).item() == pytest.approx(math.log(2), abs=1e-4)


def test_an_anchor_is_made_only_when_it_is_asked_for_and_on_plain_text_too(assistant, facts, data):
    run("convert", assistant, "--to", "hf", "--out", "hf")
    assert state_of(*facts, "--init_from", "hf").anchor.tensors.keys() == {f"general {part}" for part in anchor.PARTS}
    for line in (facts, [*facts, "--data", data]):
        assert "anchor rows" in state_of(*line, "--anchor", 1).anchor.tensors


def test_the_manuals_simpo_trains_validates_logs_its_own_column_and_resumes(assistant, pairs):
    manual = (ROOT / "docs" / "experiments.md").read_text()
    source = re.search(r"### A new way of training.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    new_file = ("gptkiln/training/objectives/simpo.py", lambda _: source)
    line = [*pairs, "--simpo_gamma", 0.5, "--max_iters", 12, "--batch_size", 2, "--learning_rate", 1e-3]
    with edited(new_file, *worked_edit("A new way of training: SimPO")):
        notices = run("train", *line, "--save_interval", 6, "--keep_checkpoints", 2).stderr
        run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000006.pt", "--out_dir", "again")
    assert_same_run("again", "out")
    first, *_, last = read_log(Path("out/training_log.csv"), from_step=0)
    assert last["val_loss"] < first["val_loss"] / 2 and last["val_margin"] > first["val_margin"]
    assert [row["margin"] for row in rows("again")] == [row["margin"] for row in rows("out")] and "margin" in notices

    lm, terms = pretrained.load(assistant), []
    state = state_of(*pairs)
    for question, *replies in decoded_pairs(state, "val"):
        scored = [reply_log_prob(lm.model(), lm.template, question, reply) for reply in replies]
        chosen, rejected = (total / length for total, length in scored)
        terms.append(-F.logsigmoid(2 * (chosen - rejected) - 0.5))
    assert first["val_loss"] == pytest.approx(torch.stack(terms).mean().item(), rel=1e-4)
