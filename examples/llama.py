"""Llama, written in flambeau.nn. It needs no torch: only tokenizers and huggingface_hub.

python examples/llama.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from flambeau import Model, nn
from flambeau.nn import functional as F
from flambeau.nn import spec


@dataclass
class Config:
    vocabulary: int
    layers: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    width: int
    epsilon: float
    theta: float
    is_tied: bool

    @staticmethod
    def read(folder: Path) -> "Config":
        given = json.loads((folder / "config.json").read_text())
        rope = given.get("rope_parameters") or given.get("rope_scaling") or given
        if given["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
            raise SystemExit("this example is for Llama with plain rotary embeddings")
        return Config(
            vocabulary=given["vocab_size"],
            layers=given["num_hidden_layers"],
            hidden=given["hidden_size"],
            inner=given["intermediate_size"],
            heads=given["num_attention_heads"],
            key_heads=given["num_key_value_heads"],
            width=given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"],
            epsilon=given["rms_norm_eps"],
            theta=rope["rope_theta"],
            is_tied=given["tie_word_embeddings"],
        )


def rotate(x: nn.Tensor, cos: nn.Tensor, sin: nn.Tensor) -> nn.Tensor:
    first, second = x.chunk(2, -1)
    return F.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, c: Config, layer: int) -> None:
        self.q_proj = nn.Linear(c.hidden, c.heads * c.width, bias=False)
        self.k_proj = nn.Linear(c.hidden, c.key_heads * c.width, bias=False)
        self.v_proj = nn.Linear(c.hidden, c.key_heads * c.width, bias=False)
        self.o_proj = nn.Linear(c.heads * c.width, c.hidden, bias=False)
        self.layer, self.width = layer, c.width

    def forward(self, x: nn.Tensor, step: nn.CacheStep, *turn: nn.Tensor) -> nn.Tensor:
        q, k, v = (
            project(x).reshape(x.shape[0], project.weight.shape[0] // self.width, self.width)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = step.attention(self.layer, rotate(q, *turn), rotate(k, *turn), v)
        return self.o_proj(mixed.flatten(1))


class FeedForward(nn.Module):
    def __init__(self, c: Config) -> None:
        self.gate_proj = nn.Linear(c.hidden, c.inner, bias=False)
        self.up_proj = nn.Linear(c.hidden, c.inner, bias=False)
        self.down_proj = nn.Linear(c.inner, c.hidden, bias=False)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, c: Config, layer: int) -> None:
        self.input_layernorm = nn.RMSNorm(c.hidden, c.epsilon)
        self.self_attn = Attention(c, layer)
        self.post_attention_layernorm = nn.RMSNorm(c.hidden, c.epsilon)
        self.mlp = FeedForward(c)

    def forward(self, x: nn.Tensor, step: nn.CacheStep, *turn: nn.Tensor) -> nn.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), step, *turn)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, c: Config) -> None:
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(c.vocabulary, c.hidden)
        self.model.layers = nn.ModuleList(Layer(c, layer) for layer in range(c.layers))
        self.model.norm = nn.RMSNorm(c.hidden, c.epsilon)
        self.lm_head = nn.Linear(c.hidden, c.vocabulary, bias=False)
        if c.is_tied:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.config = c

    def prefill(self, ids: nn.Tensor, sequence: nn.Expr, cache: nn.PagedCache) -> nn.Tensor:
        """A whole prompt of one sequence."""
        counts = F.full([1], ids.shape[0], "int64")
        return self.next_tokens(ids, F.full([1], sequence, "int64"), counts, cache)

    def decode(self, ids: nn.Tensor, sequences: nn.Tensor, cache: nn.PagedCache) -> nn.Tensor:
        """One token of each of several sequences."""
        return self.next_tokens(ids, sequences, F.full(ids.shape, 1, "int64"), cache)

    def next_tokens(
        self, ids: nn.Tensor, sequences: nn.Tensor, counts: nn.Tensor, cache: nn.PagedCache
    ) -> nn.Tensor:
        c, step = self.config, nn.CacheStep(cache, sequences, counts, ids.shape[0])
        rates = 1 / c.theta ** (F.arange(0, c.width, 2, "float32") / c.width)
        angles = step.positions[:, None, None].to("float32") * rates
        x, turn = self.model.embed_tokens(ids), (angles.cos(), angles.sin())
        for layer in self.model.layers:
            x = layer(x, step, *turn)
        return self.lm_head(self.model.norm(x[counts.cumsum(0) - 1])).argmax(-1)


def build(folder: Path) -> tuple[Model, Config]:
    llama = Llama(Config.read(folder))
    llama.load_state_dict(folder)
    tokens, cache = spec.Tensor([spec.Size("n", min=1)], "int64"), spec.Object(nn.PagedCache)
    methods = {
        "prefill": {"ids": tokens, "sequence": spec.Int(), "cache": cache},
        "decode": {"ids": tokens, "sequences": tokens, "cache": cache},
    }
    return nn.compile(llama, methods), llama.config


def greedy_tokens(model: Model, c: Config, prompt: list[int]) -> Iterator[int]:
    cache = nn.PagedCache(c.layers, c.key_heads, c.width, pages=256)
    sequence = cache.add()
    token = model.prefill(np.array(prompt), sequence, cache)
    while True:
        yield int(token[0])
        token = model.decode(token, np.array([sequence]), cache)


if __name__ == "__main__":
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    name, text = sys.argv[1:]
    source = Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    reply = islice(greedy_tokens(*build(source), tokenizer.encode(text).ids), 64)
    print(text + tokenizer.decode(list(reply)))
