"""Tiny random models of families that model.py cannot express, saved as transformers publishes them."""

import copy

import tokenizers
import torch
import transformers
from support import prose

from gptkiln.corpus.chat import END, SIMPLE_TEMPLATE, START

VOCABULARY = 320
TEXT = dict(
    vocab_size=VOCABULARY, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=256, bos_token_id=0, eos_token_id=2, pad_token_id=None,
)  # fmt: skip
GEMMA = TEXT | dict(head_dim=8, sliding_window=7, layer_types=["sliding_attention", "full_attention"])
TOWER = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
)
QWEN_3_5 = TEXT | dict(
    head_dim=16, layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8, linear_value_head_dim=8,
    linear_num_key_heads=2, linear_num_value_heads=4,
)  # fmt: skip
QWEN_TOWER = dict(
    depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, num_position_embeddings=4
)
FAMILIES = {
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3 with a tower": ("gemma3", dict(text_config=GEMMA, vision_config=TOWER, mm_tokens_per_image=4)),
    "gemma4": (
        "gemma4_text",
        GEMMA | dict(
            num_hidden_layers=4, layer_types=GEMMA["layer_types"] * 2, num_kv_shared_layers=2, global_head_dim=16,
            vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8, final_logit_softcapping=3.0,
            pad_token_id=0,
        ),
    ),
    "lfm2": ("lfm2", TEXT | dict(layer_types=["conv", "full_attention"], block_multiple_of=16)),
    "qwen3.5 with a tower": ("qwen3_5", dict(text_config=QWEN_3_5, vision_config=QWEN_TOWER)),
    "granite": ("granite", TEXT | dict(logits_scaling=4.0, embedding_multiplier=2.0, attention_dropout=0.1)),
    "phi3": ("phi3", TEXT | dict(original_max_position_embeddings=256)),
    "experts": ("qwen3_moe", TEXT | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)),
    "gpt2 with another scale": (
        "gpt2",
        dict(
            vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=256, bos_token_id=0, eos_token_id=2,
            scale_attn_by_inverse_layer_idx=True,
        ),
    ),
    # These were added after the code was written, to see that it holds for families that it was not written for.
    "unseen: olmo3": ("olmo3", GEMMA),
    "unseen: cohere2": ("cohere2", GEMMA),
    "unseen: falcon_h1": (
        "falcon_h1",
        TEXT | dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=16, lm_head_multiplier=0.5),
    ),
}  # fmt: skip


def chat_tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet, special = inner.pre_tokenizer.alphabet(), ["<s>", START, END]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    inner.train_from_iterator([prose(50)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END, chat_template=SIMPLE_TEMPLATE)


def class_of(config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def published(name, folder):
    family, settings = FAMILIES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = class_of(config).from_config(config).eval()
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p) * 0.2)
    model.save_pretrained(folder), chat_tokenizer().save_pretrained(folder)
    return model


def loaded(folder):
    model, report = class_of(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model
