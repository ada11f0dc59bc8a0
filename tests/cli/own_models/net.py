"""The golden Llama as its author might write it: with other names than the program's, and in two styles."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn

NAMES = {"tok": "model.embed_tokens", "blocks": "model.layers", "last": "model.norm", "attn": "self_attn"}
NAMES |= {"n1": "input_layernorm", "n2": "post_attention_layernorm", "ffn": "mlp"}
NAMES |= {name: f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


@dataclass
class Sizes:
    width: int
    heads: int
    kv_heads: int


def rotated(x, positions):
    half = x.shape[-1] // 2
    angle = (positions[:, None] * 1e4 ** (-torch.arange(half) / half)).repeat(1, 2)
    return x * angle.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angle.sin()


class Attention(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.size, self.group = sizes.width // sizes.heads, sizes.heads // sizes.kv_heads
        self.q, self.o = (nn.Linear(sizes.width, sizes.width, bias=False) for _ in "qo")
        self.k, self.v = (nn.Linear(sizes.width, sizes.kv_heads * self.size, bias=False) for _ in "kv")

    def forward(self, x, past):
        q, k, v = (f(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for f in (self.q, self.k, self.v))
        positions = len(past) + torch.arange(x.shape[1])
        past.append((rotated(k, positions), v))
        k, v = (torch.cat(parts, 2).repeat_interleave(self.group, 1) for parts in zip(*past, strict=True))
        y = nn.functional.scaled_dot_product_attention(rotated(q, positions), k, v, is_causal=x.shape[1] > 1)
        return self.o(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down, self.dropout = nn.Linear(inner, width, bias=False), nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.down(nn.functional.silu(self.gate(x)) * self.up(x)))


class Block(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.n1, self.n2 = (nn.RMSNorm(c.hidden_size, c["rms_norm_eps"]) for _ in range(2))
        self.attn = Attention(Sizes(c.hidden_size, c.num_attention_heads, c.num_key_value_heads))
        self.ffn = FeedForward(c.hidden_size, c.intermediate_size)

    def forward(self, x, past):
        x = x + self.attn(self.n1(x), past)
        return x + self.ffn(self.n2(x))


class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.tok, self.last = nn.Embedding(config.vocab_size, config.hidden_size), nn.RMSNorm(config.hidden_size, 0.01)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))

    def logits(self, ids, pasts):
        x = self.tok(ids)
        for block, past in zip(self.blocks, pasts, strict=True):
            x = block(x, past)
        return self.last(x) @ self.tok.weight.T

    def forward(self, ids):
        return self.logits(ids, [[] for _ in self.blocks])


class Looping(Net):
    def forward(self, ids):
        pasts = [[] for _ in self.blocks]
        return SimpleNamespace(logits=torch.cat([self.logits(token, pasts) for token in ids.split(1, 1)], 1))


class LastOnly(Net):
    def forward(self, ids, targets=None):
        return super().forward(ids)[:, -1:], None


class Broken(Net):
    def forward(self, ids):
        return ids @ self.tok.weight


def loaded(config, folder, kind="Net"):
    net, stored = globals()[kind](config), load_file(f"{folder}/model.safetensors")
    net.load_state_dict({x: stored[".".join(NAMES.get(y, y) for y in x.split("."))] for x in net.state_dict()})
    return net
