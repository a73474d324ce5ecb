import math
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import every_architecture, random_model, some_ids

from gptkiln.common.project import ROOT
from gptkiln.inference.decoder import Decoder
from model import attention_mask, rope_angles, rope_frequencies


def plain_attention(layer, x, c):
    """One head and one position at a time, with RoPE as a product of complex numbers."""

    def head(linear, norm, t, h):
        vector = linear(x[t])[h * c.head_width : (h + 1) * c.head_width]
        if norm is None:
            return vector
        if c.qk_norm:
            vector = vector / (vector.square().mean() + c.norm_eps).sqrt() * norm.weight
        if c.positions == "rope":
            half = c.head_width // 2
            speeds = rope_frequencies(c, x.device) if c.rope_scaling else c.rope_base ** (-torch.arange(half) / half)
            turned = torch.complex(vector[:half], vector[half:]) * torch.exp(1j * t * speeds)
            vector = torch.cat([turned.real, turned.imag])
        return vector

    outputs = []
    for t in range(len(x)):
        heads, seen = [], range(t + 1)[-(c.sliding_window or 99) :]
        for h in range(c.n_head):
            shared = h // (c.n_head // c.kv_heads)
            keys = torch.stack([head(layer.k, layer.k_norm, s, shared) for s in seen])
            values = torch.stack([head(layer.v, None, s, shared) for s in seen])
            heads.append((keys @ head(layer.q, layer.q_norm, t, h) / math.sqrt(c.head_width)).softmax(0) @ values)
        outputs.append(layer.out(torch.cat(heads)))
    return torch.stack(outputs)


@every_architecture
def test_attention_equals_a_plain_reference(architecture):
    model = random_model(architecture)
    c, layer, x, positions = model.config, model.blocks[0].attn, torch.randn(6, 32), torch.arange(6)
    angles, mask = rope_angles(c, positions), attention_mask(c, positions, None, x.dtype)
    torch.testing.assert_close(layer(x[None], angles, mask)[0], plain_attention(layer, x, c))


@every_architecture
def test_no_token_sees_ahead(architecture):
    model, ids = random_model(architecture), some_ids(2, 16)
    changed = torch.cat([ids[:, :9], (ids[:, 9:] + 1) % 64], 1)
    before, after = model(ids)[0], model(changed)[0]
    assert torch.equal(before[:, :9], after[:, :9])
    assert not torch.allclose(before[:, 9], after[:, 9])


@every_architecture
@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_cached_logits_equal_uncached(architecture, fixed_shapes, batch):
    model, ids = random_model(architecture), some_ids(batch, 16)
    decoder = Decoder(model, batch, 16, graphed=fixed_shapes)
    decoder.prefill(some_ids(batch, 12).flip(1))  # what an earlier prompt left in the cache must not show
    cached = [decoder.prefill(ids[:, :5])] + [decoder.advance(ids[:, t]) for t in range(5, 16)]
    torch.testing.assert_close(torch.stack(cached, 1), model(ids)[0][:, 4:])


def test_the_loss_covers_every_position():
    model, x, y = random_model(), some_ids(2, 16), some_ids(2, 16).flip(0)
    logits, loss = model(x, y)
    torch.testing.assert_close(loss, -F.log_softmax(logits, -1).gather(2, y[..., None]).mean())


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match="block_size"):
        random_model()(some_ids(1, 17))


def test_model_py_and_config_py_train_a_step_with_nothing_but_torch():
    for name in ("model.py", "config.py"):
        shutil.copy(ROOT / name, ".")
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["gptkiln", "numpy", "tqdm", "tiktoken", "tokenizers", "dataset", "optim"]))
        import torch
        from config import GPTConfig
        from model import GPT
        model, ids = GPT(GPTConfig(n_layer=1, n_embed=64)), torch.arange(17)[None]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            logits, loss = model(ids[:, :-1], ids[:, 1:])
            loss.backward()
            optimizer.step()
            print(loss.item())
    """
    result = subprocess.run([sys.executable, "-E", "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, after = map(float, result.stdout.split())
    assert after < before == pytest.approx(math.log(4096))
