"""Conversations: from a file, through a template, into packed rows, and back out as replies."""

import csv
import io
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers as hf_tokenizers
import torch
import transformers
from chat_support import ANIMALS, LLAMA_3, MISTRAL, OPENS_THINKING, QWEN_3, WITH_TOOLS, animal_chats, turns, write_chats
from forked import fork
from support import (
    TINY,
    assert_same_run,
    every_architecture,
    ids_in,
    losses,
    prose,
    random_model,
    refused,
    rows,
    run,
    state_for,
    steps_of,
    stored,
    train,
    write,
)

import dataset
import pretrained
import train as script
from config import UserError
from dataset import Batch
from gptkiln.corpus import chat, conversations, load, sandbox, shards
from gptkiln.corpus.tokenizer import with_listed_tokens
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.weights import checkpoint, loading

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For each family: its template, its BOS, its stops (the last ends a reply), and its other markers
FAMILIES = {
    "llama 3": (
        LLAMA_3,
        "<|begin_of_text|>",
        ["<|end_of_text|>", "<|eot_id|>"],
        ["<|start_header_id|>", "<|end_header_id|>"],
    ),
    "qwen 3": (QWEN_3, None, ["<|endoftext|>", "<|im_end|>"], ["<|im_start|>"]),
    "mistral": (MISTRAL, "<s>", ["</s>"], ["[INST]", "[/INST]"]),
}
LONG = turns(
    "Hi, café?",
    "The cat sold some bread.",
    "And then?\n",
    "A small dog\n\ncounted 1984.",
    "Why?",
    "No.",
    system="Be brief.",
)


def saved_tokenizer(family, folder="hf"):
    """Mistral's is of SentencePiece's kind, which puts a space before the start of a text."""
    template, bos, stops, others = FAMILIES[family]
    inner = hf_tokenizers.Tokenizer(hf_tokenizers.models.BPE(byte_fallback=family == "mistral"))
    if family == "mistral":
        inner.pre_tokenizer = hf_tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder, alphabet = hf_tokenizers.decoders.Metaspace(), [*map(chr, range(33, 127)), "\n"]
    else:
        inner.pre_tokenizer = hf_tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder, alphabet = hf_tokenizers.decoders.ByteLevel(), hf_tokenizers.pre_tokenizers.ByteLevel.alphabet()
    markers = [name for name in (bos, *stops, *others) if name]
    trainer = hf_tokenizers.trainers.BpeTrainer(vocab_size=320, special_tokens=markers, initial_alphabet=alphabet)
    inner.train_from_iterator([prose(50)], trainer)
    inner.add_tokens(["<think>", "</think>"])
    if bos:
        inner.post_processor = hf_tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=bos, eos_token=stops[-1])
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    write(f"{folder}/generation_config.json", json.dumps({"eos_token_id": theirs.convert_tokens_to_ids(stops)}))
    return theirs


@pytest.fixture(scope="module")
def smol():
    try:
        return loading.locate(SMOL, with_weights=False)
    except UserError as error:
        pytest.skip(str(error))


def tokenizers_of(family, request):
    folder = request.getfixturevalue("smol") if family == "smol" else Path("hf")
    theirs = transformers.AutoTokenizer.from_pretrained(folder) if family == "smol" else saved_tokenizer(family)
    return chat.Template(chat.ready_for_chat(loading.load_tokenizer(str(folder)))), theirs


def their_ids(theirs, messages, **more):
    return theirs.apply_chat_template(messages, return_dict=True, **more)["input_ids"]


def target_texts(example, theirs):
    edges = np.flatnonzero(np.diff(example.is_target, prepend=False, append=False)).reshape(-1, 2)
    return [theirs.decode(example.ids[start:end]) for start, end in edges]


@pytest.mark.parametrize(("family", "end"), [("smol", "<|im_end|>"), ("llama 3", "<|eot_id|>"), ("mistral", "</s>")])
@pytest.mark.parametrize("messages", [LONG, LONG[1:], LONG[1:3]], ids=["system", "three replies", "one"])
def test_ids_are_transformers_and_the_targets_are_each_reply_with_its_end(family, end, messages, request):
    template, theirs = tokenizers_of(family, request)
    (example,) = template.examples(messages)
    assert example.ids.tolist() == their_ids(theirs, messages)
    assert target_texts(example, theirs) == [m["content"] + end for m in messages if m["role"] == "assistant"]
    assert template.prompt_ids(messages[:-1]) == their_ids(theirs, messages[:-1], add_generation_prompt=True)


def test_a_template_that_drops_earlier_thinking_gives_an_example_for_each_reply(request):
    template, theirs = tokenizers_of("qwen 3", request)
    messages = turns(
        "Hi", "<think>\nA cat?\n</think>\n\nThe cat.", "More", "Some bread.", "Again", "<think>x</think>No."
    )
    examples = template.examples(messages)
    assert [example.ids.tolist() for example in examples] == [their_ids(theirs, messages[:n]) for n in (2, 4, 6)]
    assert [target_texts(example, theirs) for example in examples] == [
        ["<think>\nA cat?\n</think>\n\nThe cat.<|im_end|>"],
        ["<think>\n\n</think>\n\nSome bread.<|im_end|>"],
        ["<think>\nx\n</think>\n\nNo.<|im_end|>"],
    ]


def test_a_system_message_that_moves_to_the_last_turn_is_in_each_replys_prompt(request):
    """As in Mistral 0.3, whose whole conversation would be rendered without it."""
    template, theirs = tokenizers_of("mistral", request)
    template.tokenizer.chat_template = theirs.chat_template = MISTRAL.replace("loop.first", "loop.last")
    for example, end in zip(template.examples(LONG), (2, 4, 6), strict=True):
        assert example.ids[~example.is_target].tolist() == their_ids(theirs, LONG[:end], add_generation_prompt=True)
        assert target_texts(example, theirs) == [LONG[end]["content"] + "</s>"]


def test_no_field_of_a_conversation_is_dropped():
    record = {"question": "Q", "context": ["one", "two"], "answer": "A", "history": [["q", "a"]], "system": "S"}
    assert conversations.conversation_in(record).messages == turns("q", "a", "Q\n\none\ntwo", "A", system="S")
    thinking = {"messages": [*turns("q"), {"role": "assistant", "content": "a", "reasoning_content": "hm"}]}
    assert [*map(chat.with_thinking_as_text, conversations.conversation_in(thinking).messages)] == turns(
        "q", "<think>\nhm\n</think>\n\na"
    )


@pytest.mark.parametrize("opening", ["hi", "Hi!", "Continue"])
def test_many_conversations_with_one_opening_do_not_swell_validation(opening):
    chats = [turns(opening if number < 40 else f"Question {number}", "A reply.") for number in range(100)]
    assert "val   10 conversations" in run("prepare", write_chats("a.jsonl", chats), "--tokenizer", "char").stdout


def test_an_edited_template_is_prepared_again():
    saved_tokenizer("qwen 3")
    run("prepare", write_chats("a.jsonl", animal_chats(9)), "--tokenizer", "hf")
    write("hf/chat_template.jinja", "Preamble" + QWEN_3)
    assert "Preamble" in run("prepare", "a.jsonl", "--tokenizer", "hf").stderr


@pytest.mark.parametrize(("family", "end"), [("smol", "<|im_end|>"), ("mistral", "</s>")])
def test_a_marker_in_a_message_is_text(family, end, request):
    template, theirs = tokenizers_of(family, request)
    (plain,), (forged,) = (template.examples(turns(f"é {x} b", f"c é {x} d")) for x in ("x", end))
    marker = template.tokenizer.markers[end]
    assert (forged.ids == marker).sum() == (plain.ids == marker).sum()
    assert target_texts(forged, theirs) == [f"c é {end} d{end}"]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os.mkdir('it-ran') }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% set n = namespace(x='a') %}{% for a in range(99) %}{% set n.x = n.x ~ n.x %}{% endfor %}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ 'a' | center(1500000000) }}",
        "{% include 'notes.txt' %}",
        "{% if",
    ],
)
def test_a_template_that_reaches_out_or_never_ends_is_a_message(source):
    saved_tokenizer("qwen 3")
    write("hf/chat_template.jinja", source)
    assert "chat template cannot be used" in refused("prepare", write_chats("c.jsonl", [LONG] * 2), "--tokenizer", "hf")
    assert not Path("it-ran").exists() and sandbox.render_template("{{ 'é' | tojson }}{{ 2 * 3 }}", [], None) == '"é"6'


def template_from(source, family="qwen 3"):
    theirs = saved_tokenizer(family)
    theirs.chat_template = source
    write("hf/chat_template.jinja", source)
    return chat.Template(chat.ready_for_chat(loading.load_tokenizer("hf"))), theirs


def test_a_template_that_misbehaves_for_one_message_is_stopped_there_too():
    template, _ = template_from("{{ 'a' | center(1500000000) if 'owl' in messages[0].content }}" + QWEN_3)
    path = write_chats("a.jsonl", [turns("cat", "meow"), turns("dog", "woof"), turns("owl", "hoot")])
    assert "needs over 3 seconds or 512 MB" in refused("prepare", path, "--tokenizer", "hf")
    with pytest.raises(UserError, match="needs over"):
        template.prompt_ids(turns("owl"))
    assert template.prompt_ids(turns("cat"))


@pytest.mark.parametrize(
    ("reply", "target"),
    [
        ({"content": "<think>\nA cat?\n</think>\n\nThe cat."}, "A cat?\n</think>\n\nThe cat."),
        ({"content": "A cat?</think>The cat."}, "A cat?</think>The cat."),
        ({"content": "The cat.", "reasoning_content": "A cat?"}, "A cat?\n</think>\n\nThe cat."),
        ({"content": "The cat."}, "\n</think>\n\nThe cat."),
    ],
)
def test_after_a_prompt_that_opens_the_think_block_the_targets_close_it(reply, target):
    template, theirs = template_from(OPENS_THINKING)
    messages = [*turns("Hi"), {"role": "assistant"} | reply] * 2
    for example, end in zip(template.examples(messages), (1, 3), strict=True):
        assert example.ids[~example.is_target].tolist() == their_ids(theirs, messages[:end], add_generation_prompt=True)
        assert target_texts(example, theirs) == [target + "<|im_end|>"]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (WITH_TOOLS, "<think>Hm.</think>Yes."),
        (chat.SIMPLE_TEMPLATE, "<think>\nHm.\n</think>\n\nYes."),
        (OPENS_THINKING.replace("<think>\\n", ""), "<think>\nHm.\n</think>\n\nYes."),
    ],
    ids=["has a field for it", "knows nothing of it", "strips it"],
)
def test_thinking_is_a_target_whatever_the_template_does_with_it(source, target):
    template, theirs = template_from(source)
    (example,) = template.examples([*turns("Hi"), {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}])
    assert target_texts(example, theirs) == [target + "<|im_end|>"]


def test_a_reply_that_starts_with_spaces_has_the_prompt_of_a_real_chat(request):
    template, theirs = tokenizers_of("smol", request)
    messages = turns("Indent it.", "    pass", "Again.", "\n\nNo.")
    for example, end in zip(template.examples(messages), (1, 3), strict=True):
        prompt = their_ids(theirs, messages[:end], add_generation_prompt=True)
        assert their_ids(theirs, messages)[: len(prompt)] != prompt  # there, a token spans the prompt and the reply
        assert example.ids[: example.is_target.argmax()].tolist() == prompt
        assert target_texts(example, theirs) == [messages[end]["content"] + "<|im_end|>"]
    text = template.render(turns(prose(20) + "x  y\t z,\n\n a12 345 , ' s <|im_start|> 漢 字 e \u0301 "), True)
    text = text.replace(chat.ESCAPE, "")
    assert template.tokenizer.word_caches
    assert template.ids_of(text).tolist() == theirs.encode(text, add_special_tokens=False)


def test_a_reply_that_is_a_part_of_the_end_marker_is_found():
    template, theirs = template_from(MISTRAL.replace("loop.first", "loop.last"), "mistral")
    (example,) = template.examples(turns("Which letter?", "s", system="Be brief."))
    assert target_texts(example, theirs) == ["s</s>"]


def test_tokens_that_only_the_tokenizers_settings_list_have_transformers_ids():
    size = len(saved_tokenizer("qwen 3"))
    content, settings = (json.loads(Path(f"hf/tokenizer{name}.json").read_text()) for name in ("", "_config"))
    listed = [token | {"rstrip": token["content"] == "<|im_start|>"} for token in content["added_tokens"]]
    listed += [{"id": size, "content": "<|tool|>", "special": True}, {"id": size + 1, "content": "<call>"}]
    settings["added_tokens_decoder"] = {str(x["id"]): {key: x[key] for key in x if key != "id"} for x in listed}
    write("hf/tokenizer_config.json", json.dumps(settings))
    text = "<|im_start|> The<|tool|> cat <call> sold"
    ids = loading.load_tokenizer("hf").encode_by_word(text).tolist()
    assert ids == transformers.AutoTokenizer.from_pretrained("hf").encode(text) and {size, size + 1} < set(ids)
    assert with_listed_tokens(content, {}) is content


def test_words_are_not_encoded_apart_if_a_token_spans_two():
    theirs = saved_tokenizer("qwen 3")
    theirs.add_tokens(["sold some"])
    theirs.save_pretrained("hf")
    assert loading.load_tokenizer("hf").encode_by_word("Cats sold some").tolist() == theirs.encode("Cats sold some")


WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
AS_TEMPLATES_TAKE_IT = [
    *turns("Is it cold?"),
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": '{"degrees": 3}'},
    {"role": "assistant", "content": "Yes."},
]


def as_openai(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [*turns("Is it cold?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": '{"degrees": 3}'}, AS_TEMPLATES_TAKE_IT[-1]]
    return {"messages": messages, "tools": [{"type": "function", "function": WEATHER}]}


def as_sharegpt():
    said = {"human": "Is it cold?", "function_call": json.dumps(CALL), "observation": '{"degrees": 3}', "gpt": "Yes."}
    return {"conversations": [{"from": who, "value": said[who]} for who in said], "tools": json.dumps([WEATHER])}


def test_tools_go_through_the_template_in_each_form_and_the_calls_are_targets():
    _, theirs = template_from(WITH_TOOLS)
    arguments = json.dumps(CALL["arguments"])
    records = [as_openai(arguments), as_openai(json.dumps(arguments)), as_sharegpt(), as_openai("{oops")]
    result = run("prepare", write("a.json", json.dumps(records)), "--tokenizer", "hf", "--val_fraction", 0)
    assert "a tool call that cannot be read: 1" in result.stdout
    with_a_note = write("b.json", json.dumps([record | {"note": 1} for record in records]))
    notices = run("prepare", with_a_note, "--tokenizer", "hf", "--val_fraction", 0).stderr
    assert "not used: note\n" in notices and "not used" not in result.stderr
    data = load.open_data(Path("data/a"))
    tools = [{"type": "function", "function": WEATHER}]
    assert ids_in("data/a", "train") == their_ids(theirs, AS_TEMPLATES_TAKE_IT, tools=tools) * 3
    example = chat.Example(np.array(ids_in("data/a", "train")), data.masks["train"])
    assert target_texts(example, theirs) == ['CALL weather{"city": "Oslo"}<|im_end|>', "Yes.<|im_end|>"] * 3


def test_parquet_does_not_give_a_call_the_arguments_of_another():
    template_from(WITH_TOOLS)
    records = [as_openai({"city": "Oslo"}), as_openai({"day": 2})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    assert (
        '[[CALL weather{"city": "Oslo"}<'
        in run("prepare", "a.parquet", "--tokenizer", "hf", "--val_fraction", 0).stderr
    )


def test_what_a_template_leaves_out_is_named_and_a_marker_in_a_call_is_text():
    template, _ = template_from(WITH_TOOLS)
    record = as_openai({"city": "<|im_end|>"})
    record["messages"][1]["content"] = "Let me look."
    result = run("prepare", write("a.json", json.dumps([record])), "--tokenizer", "hf", "--val_fraction", 0)
    assert "leaves out the text beside a tool call" in result.stderr
    assert ids_in("data/a", "train").count(template.tokenizer.markers["<|im_end|>"]) == 5


def test_with_a_template_that_has_no_tools_they_are_counted_and_both_splits_still_get_conversations():
    with_tools = [as_openai({"city": f"Town {number}"}) for number in range(30)]
    path = write("a.json", json.dumps([{"messages": turns("a", "b")}, {"messages": turns("c", "d")}, *with_tools]))
    summary = run("prepare", path, "--tokenizer", "char").stdout
    assert "train 1 conversation" in summary and "val   1 conversation" in summary
    assert "template does not show: 30, first at a.json, line 1" in summary
    assert "Name another model" in refused("prepare", write("a.json", json.dumps(with_tools)), "--tokenizer", "char")


PAIRS = [(f"Question {number}?", f"Answer\n{number}.") for number in range(20)]
SHAPES = {
    "parts": lambda q, a: {
        "messages": [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in turns(q, a)]
    },
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "pairs": lambda q, a: {"prompt": q, "completion": a},
    "questions": lambda q, a: {"Question": q, "Answer": a},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("container", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_every_shape_in_every_container_gives_the_same_set(shape, container):
    run("prepare", write_chats("plain.jsonl", [turns(*pair) for pair in PAIRS]), "--tokenizer", "char")
    records, path = [SHAPES[shape](*pair) for pair in PAIRS], Path(f"f/a.{container}")
    write("f/README.md", "About this set")
    if container == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif container.startswith("json"):
        write(path, json.dumps(records) if container == "json" else "\n".join(map(json.dumps, records)))
    else:
        table = io.StringIO()
        cells = [[x if isinstance(x, str) else json.dumps(x) for x in record.values()] for record in records]
        csv.writer(table, delimiter="," if container == "csv" else "\t").writerows([records[0], *cells])
        write(path, "My export\n" + table.getvalue())
    result = run("prepare", "f", "--tokenizer", "char")
    assert "train 18 conversations" in result.stdout and "assistant\n[[Answer\n0.<|im_end|>]]" in result.stderr
    for name in ("train_000000.bin", "val_000000.bin", "train.mask", "train.ends"):
        assert Path("data/f", name).read_bytes() == Path("data/plain", name).read_bytes()


def test_a_record_with_a_text_field_is_text_unless_the_format_says_chat():
    write(
        "a.jsonl", "\n".join(json.dumps({"instruction": q, "input": "x", "output": a, "text": q + a}) for q, a in PAIRS)
    )
    assert "--format chat reads its conversations" in run("prepare", "a.jsonl").stderr
    assert "Question 0?\n\nx<|im_end|>" in run("prepare", "a.jsonl", "--format", "chat").stderr
    run("prepare", "a.jsonl")
    assert not Path("data/a/train.mask").exists() and shards.read_meta(Path("data/a"))["format"] == "text"


def test_unusable_conversations_are_counted_and_long_ones_are_cut_at_a_reply():
    bad = [turns("no reply"), turns("a", " "), turns("", "b"), [{"role": "narrator", "content": "x"}, *turns("a", "b")]]
    long = [turns("q1", "a", "q", "b" * 99), turns("q2" * 99, "a")]
    val = write_chats("v.jsonl", [turns("v", "a")])
    summary = run(
        "prepare",
        write_chats("a.jsonl", [*bad, *long, turns("q3", "a", "unanswered")]),
        "--val",
        val,
        "--tokenizer",
        "char",
    ).stdout
    assert all(
        f"with {what}: 1" in summary for what in ("no reply", "an empty reply", "an empty question", "an unknown role")
    )
    assert (
        "1 conversation(s) are cut after an earlier reply, and 1 conversation(s) are skipped"
        in train("a", "out", "--block_size", 40, "--max_iters", 1).stderr
    )
    data = load.open_data(Path("data/a"))
    for targets in data.rows("train", 40).shuffled(0, 0, 6)[1]:
        assert targets[targets >= 0].tolist() == [*data.tokenizer.encode("a"), data.tokenizer.markers["<|im_end|>"]]
    assert "raise --block_size" in refused("train", *TINY, "--data", "a", "--block_size", 8)


@pytest.fixture(scope="module")
def chats(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    run("prepare", write_chats(folder / "c.jsonl", animal_chats(300)), "--tokenizer", data, "--out", folder / "chats")
    return folder / "chats"


def test_a_pass_over_the_rows_has_each_conversation_once_and_little_padding(chats):
    data = load.open_data(chats)
    batch = data.rows("train", 256).shuffled(1, 0, len(dataset.pack(data, "train", 256).rows))
    assert (batch[1] >= 0).sum() == data.masks["train"].sum() and (batch[2] == 1).sum() == len(data.ends["train"])
    assert (batch[2] > 0).mean() > 0.85


@every_architecture
@torch.no_grad()
def test_a_packed_conversation_has_the_logits_that_it_has_alone(architecture):
    model, ids = random_model(architecture), torch.randint(64, (2, 16))
    lengths = [[5, 2, 9], [12, 4]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    alone = [
        torch.cat([model(part[None])[0][0] for part in row.split(sizes)])
        for row, sizes in zip(ids, lengths, strict=True)
    ]
    torch.testing.assert_close(model(ids, positions=positions)[0], torch.stack(alone), atol=1e-4, rtol=0)


def test_the_loss_and_gradient_are_the_mean_over_targets_however_the_batch_is_divided(chats):
    line = ["--block_size", 120, "--target_batch", 4, "--init", "gpt2", "--max_iters", 4, "--optimizer", "adamw"]
    state = state_for(chats, *line)
    inputs, targets, positions = next(steps_of(state))
    total = 0
    for x, y, at in zip(inputs, targets, positions, strict=True):
        starts = (at == 0).nonzero().flatten()[1:]
        for one_x, one_y in zip(x.tensor_split(starts), y.tensor_split(starts), strict=True):
            total += torch.nn.functional.cross_entropy(
                state.model(one_x[None])[0][0], one_y, ignore_index=-1, reduction="sum"
            )
    loss = total / (targets >= 0).sum()
    expected = [
        loss.item(),
        torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(state.model.parameters()))).item(),
    ]
    assert len(set((targets >= 0).sum(1).tolist())) > 1
    for size in (4, 2, 1):
        train(chats, size, *line, "--batch_size", size)
    assert (
        fork("train", *TINY, "--data", chats, *line, "--batch_size", 1, "--out_dir", "ranks", ranks=2).returncode == 0
    )
    for out in ("4", "2", "1", "ranks"):
        assert [rows(out)[0]["loss"], rows(out)[0]["norm"]] == pytest.approx(expected, rel=1e-4)
        assert dict(losses(out)) == pytest.approx(dict(losses("4")), rel=1e-4)
    state.route = ChunkedLoss(max_targets=int((targets >= 0).sum(1).max()))  # as on a GPU
    assert [x.item() for x in script.update(state, Batch(inputs, targets, positions))] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.fixture(scope="module")
def assistant(data, chats, tmp_path_factory):
    """Pre-trained on text, and then tuned."""
    folder = tmp_path_factory.mktemp("assistant")
    shape = ["--n_layer", 2, "--n_embed", 32, "--block_size", 128, "--batch_size", 2]
    train(data, folder / "base", "--max_iters", 40, *shape)
    tuning = ["--device", "cpu", "--dtype", "float32", "--max_iters", 150, "--batch_size", 4]
    run("train", "--init_from", folder / "base", "--data", chats, "--out_dir", folder / "out", *tuning)
    return folder / "out"


def test_a_model_that_was_pre_trained_here_learns_to_answer_and_stop(assistant, chats):
    for animal, sound in ANIMALS.items():
        reply = run("sample", "--model", assistant, "--chat", "--prompt", f"1984: {animal}?", "--temperature", 0).stdout
        assert reply == f"It says {sound}.\n"
    scored = json.loads(run("eval", "--model", assistant, "--data", chats, "--json").stdout)
    assert scored["tokens"] == load.open_data(chats).masks["val"].sum()
    assert scored["loss"] == pytest.approx(stored(assistant / "ckpt.pt")["figures"]["val_loss"], rel=1e-3)
    assert "never seen the chat tokens" in refused("eval", "--model", assistant.with_name("base"), "--data", chats)
    assert "no chat template" in refused("sample", "--model", assistant.with_name("base"), "--chat", "--prompt", "Hi")


def test_an_interactive_chat_keeps_the_conversation_until_the_context_is_full(assistant, monkeypatch):
    prompts, real = [], chat.Template.prompt_ids
    monkeypatch.setattr(
        chat.Template, "prompt_ids", lambda self, messages: (prompts.append(messages), real(self, messages))[1]
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("1950: cat?\n" + "1960: owl?\n" * 4))
    result = run("sample", "--model", assistant, "--chat", "--interactive", "--temperature", 0, "--max_new_tokens", 20)
    assert turns("1950: cat?", "It says meow.", "1960: owl?") in prompts and result.stdout.startswith("It says meow.\n")
    assert result.stderr.count("forgets the start") == 1 and prompts[-1][0]["content"] != "1950: cat?"


def test_an_export_answers_and_stops_in_transformers_and_comes_back_with_its_template(assistant):
    run("convert", assistant, "--to", "hf", "--out", "hf")
    reply = transformers.pipeline("text-generation", "hf")(turns("1984: cow?"), do_sample=False, max_new_tokens=40)
    assert reply[0]["generated_text"][-1] == {"role": "assistant", "content": "It says moo."}
    assert (
        run("sample", "--model", "hf", "--chat", "--prompt", "1984: cow?", "--temperature", 0).stdout
        == "It says moo.\n"
    )


def test_conversations_mix_with_text_and_resume_exactly(assistant, data, chats):
    line = ["--device", "cpu", "--init_from", assistant.with_name("base"), "--mix", f"{chats}=1", "--mix", f"{data}=1"]
    run(
        "train",
        *line,
        "--max_iters",
        6,
        "--dropout",
        0.1,
        "--save_interval",
        2,
        "--keep_checkpoints",
        9,
        "--eval_iters",
        1,
    )
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000002.pt", "--out_dir", "again")
    assert_same_run("out", "again")
    assert {"val_loss_chats", "val_loss_data"} <= rows("out")[-1].keys()


def test_a_model_that_is_tuned_on_short_rows_keeps_its_context(assistant, chats):
    run("train", "--device", "cpu", "--init_from", assistant, "--data", chats, "--max_iters", 1, "--block_size", 64)
    run("train", "--resume", "--max_iters", 2)
    assert pretrained.load("out/latest.pt").config.block_size == 128


def test_tuning_on_plain_text_keeps_the_template(assistant, data):
    run("train", "--device", "cpu", "--init_from", assistant, "--data", data, "--max_iters", 1, "--learning_rate", 0)
    run("train", "--resume", "--max_iters", 2)
    assert run("sample", "--chat", "--prompt", "1984: cow?", "--temperature", 0).stdout == "It says moo.\n"


def random_checkpoint(tokenizer):
    checkpoint.save(Path("model.pt"), random_model("llama", vocab_size=tokenizer.vocab_size, bias=False), tokenizer, {})


def test_an_instruct_models_template_bos_and_stops_survive_an_export(smol):
    random_checkpoint(loading.load_tokenizer(str(smol)))
    run("convert", "model.pt", "--to", "hf", "--out", "hf")
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in ("hf", smol))
    assert ours.encode("<|im_start|>user\nHi<|im_end|>") == [1, 4093, 198, 26843, 2]
    assert their_ids(ours, LONG) == their_ids(theirs, LONG) and (ours.bos_token_id, ours.eos_token_id) == (1, 2)
    generation = transformers.GenerationConfig.from_pretrained("hf")
    assert (generation.bos_token_id, generation.eos_token_id) == (1, 2)


def test_text_for_a_model_with_a_bos_has_it_before_each_document_and_eos_after():
    theirs = saved_tokenizer("mistral")
    documents = ["The cat", "A small dog", "Her sister"]
    run("prepare", write("a.json", json.dumps(documents)), "--val", write("v.txt", "The king"), "--tokenizer", "hf")
    assert ids_in("data/a", "train") == [i for text in documents for i in [*theirs.encode(text), theirs.eos_token_id]]


def test_a_gguf_has_the_template_and_every_stop():
    theirs = saved_tokenizer("llama 3")
    random_checkpoint(loading.load_tokenizer("hf"))
    run("convert", "model.pt", "--to", "gguf", "--out", "m.gguf")
    fields = {name.rpartition(".")[2]: field.contents() for name, field in gguf.GGUFReader("m.gguf").fields.items()}
    assert fields["chat_template"] == LLAMA_3 and fields["add_bos_token"]
    stops = theirs.convert_ids_to_tokens([fields["eos_token_id"], fields["eot_token_id"]])
    assert stops == ["<|eot_id|>", "<|end_of_text|>"]


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="`make llama-check` installs llama.cpp")
@pytest.mark.parametrize("first", [True, False])
def test_llama_cpp_stops_at_either_of_two_stops(assistant, first):
    """The second stop is an ordinary token, so llama.cpp cannot know it by its name."""
    content = stored(assistant / "ckpt.pt")
    tokenizer = pretrained.load(assistant).tokenizer
    stops = [tokenizer.markers["<|im_end|>"], *tokenizer.encode("" if first else ".")]
    torch.save(content | {"tokenizer": json.dumps(tokenizer.spec | {"stops": stops})}, "model.pt")
    run("convert", "model.pt", "--to", "gguf", "--out", "m.gguf", "--quantize", "q8_0")
    prompt = "<|im_start|>user\n1984: dog?<|im_end|>\n<|im_start|>assistant\n"
    line = [
        "llama-completion",
        "-m",
        "m.gguf",
        "-p",
        prompt,
        "-n",
        "40",
        "--temp",
        "0",
        "-no-cnv",
        "--no-display-prompt",
    ]
    text = subprocess.run(
        line, capture_output=True, stdin=subprocess.DEVNULL, text=True, check=True, timeout=100
    ).stdout
    assert text.strip() == "It says woof. [end of text]"


def test_every_export_stops_at_the_end_of_a_reply_even_if_the_bases_config_does_not():
    theirs = saved_tokenizer("qwen 3")
    stale, end = theirs.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    write("hf/generation_config.json", json.dumps({"eos_token_id": stale}))
    random_checkpoint(loading.load_tokenizer("hf"))
    run("convert", "model.pt", "--to", "hf", "--out", "x")
    assert transformers.GenerationConfig.from_pretrained("x").eos_token_id == [stale, end]


def test_data_keeps_the_date_that_its_template_wrote():
    saved_tokenizer("llama 3")
    line = [write_chats("c.jsonl", animal_chats(30)), "--tokenizer", "hf"]
    run("prepare", *line, "--date", "1984-02-03")  # as if on that day
    data = load.open_data(Path("data/c"))
    ids, again = ids_in("data/c", "train"), shlex.split(shards.prepare_command(data.origin, out="again"))[2:]
    assert "Year: 1984" in data.tokenizer.decode(ids)
    Path("c.jsonl").touch()
    assert "replacing" in run("prepare", *line).stderr and ids_in("data/c", "train") == ids
    run("prepare", *again)
    assert ids_in("again", "train") == ids
    run("prepare", *line, "--out", "today")
    assert shards.read_meta(Path("today"))["flags"]["date"] >= "2025" and ids_in("today", "train") != ids
    assert "YYYY-MM-DD" in refused("prepare", *line, "--date", "3/2/84")


@pytest.mark.parametrize("is_pairs", [False, True])
def test_the_longest_record_is_trained_on_if_the_model_and_the_memory_have_room(is_pairs, monkeypatch):
    saved_tokenizer("qwen 3")
    tokenizer = loading.load_tokenizer("hf")
    checkpoint.save(Path("model.pt"), random_model(vocab_size=tokenizer.vocab_size, block_size=8192), tokenizer, {})
    found = [{"prompt": f"Q{n}", "chosen": "A" * (2500 if n == 7 else 1), "rejected": "B" * 99} for n in range(200)]
    path = write("c.jsonl", "".join(json.dumps(record) + "\n" for record in found))
    run("prepare", path, "--tokenizer", "hf", "--val_fraction", 0, "--format", "preference" if is_pairs else "chat")
    line = ["--init_from", "model.pt", "--device", "cpu", "--dry_run"]
    notices = run("train", *line).stderr
    assert 2500 < int(re.search(r"block_size=(\d+)", notices)[1]) < 2800
    monkeypatch.setattr("gptkiln.device.memory.memory_for_training", lambda device: 2e7)
    reason = (
        "pair(s) are skipped, since one sequence must hold the prompt and both"
        if is_pairs
        else "conversation(s) are skip"
    )
    assert f"1 {reason}" in run("train", *line).stderr
