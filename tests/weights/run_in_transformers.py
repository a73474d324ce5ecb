"""Checks exports in a process that cannot import this project. test_export_code.py runs it, with their folders."""

import sys

sys.modules.update(dict.fromkeys(["gptkiln", "model", "config", "layers", "squash"]))

import torch
import torch.nn.functional as F
import transformers

GREEDY = dict(do_sample=False, max_new_tokens=10)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def check_logits_and_loss(model, expected):
    ids, logits = expected["ids"], expected["logits"]
    output = model(ids, labels=ids)
    assert_close(output.logits, logits)
    assert_close(output.loss, F.cross_entropy(logits[0, :-1], ids[0, 1:]))
    output.loss.backward()
    assert model.get_input_embeddings().weight.grad.any()

    first = ids[:, :5]
    packed = model(first.repeat(1, 2), position_ids=torch.arange(5).repeat(1, 2)).logits
    if expected["uses_kv_cache"]:  # the other edit ignores the positions
        assert_close(packed[:, 5:], logits[:, :5])


def check_generation(model, tokenizer, expected):
    prompts = expected["prompts"]
    alone = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    width = batch.input_ids.size(1)
    assert not batch.attention_mask.all()

    for use_cache in (True, False):
        output = model.generate(
            **batch, **GREEDY, use_cache=use_cache, output_logits=True, return_dict_in_generate=True
        )
        assert tokenizer.batch_decode(output.sequences[:, width:], skip_special_tokens=True) == expected["texts"]
        for row, prompt in enumerate(alone):
            ids = torch.cat([prompt.input_ids[0], output.sequences[row, width:-1]])
            assert_close(torch.stack(output.logits)[:, row], model(ids[None]).logits[0, -10:])

    beams = dict(GREEDY, num_beams=3, num_return_sequences=3, output_scores=True, return_dict_in_generate=True)
    together = model.generate(**batch, **beams)
    for row, prompt in enumerate(alone):
        single = model.generate(**prompt, **beams, use_cache=False)
        assert_close(together.sequences_scores[3 * row : 3 * row + 3], single.sequences_scores)

    # The cache grows, and then the text outgrows the context.
    context = model.config.max_position_embeddings
    output = model.generate(
        **alone[0], do_sample=False, max_new_tokens=context + 3, output_logits=True, return_dict_in_generate=True
    )
    assert output.sequences.size(1) > context
    assert_close(output.logits[-1], model(output.sequences[:, -context - 1 : -1]).logits[:, -1])


for folder in sys.argv[1:]:
    print("checking", folder, flush=True)
    expected = torch.load(f"{folder}.expected")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.uses_kv_cache == expected["uses_kv_cache"]
    assert sum(p.numel() for p in model.parameters()) == expected["parameters"]  # so what was tied still is
    check_logits_and_loss(model, expected)
    with torch.no_grad():
        check_generation(model, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True), expected)
        model.save_pretrained(f"{folder}-again")
        assert_close(load(f"{folder}-again", trust_remote_code=True)(expected["ids"]).logits, expected["logits"])

    in_16_bits = load(folder, trust_remote_code=True, dtype=torch.bfloat16)
    assert in_16_bits.generate(expected["ids"][:, :3], **GREEDY).shape == (1, 13)

    pipeline = transformers.pipeline("text-generation", folder, trust_remote_code=True)
    written = pipeline(expected["prompts"][0], **GREEDY, return_full_text=False)[0]["generated_text"]
    assert written == expected["texts"][0]
