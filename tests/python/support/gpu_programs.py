"""Programs that reach the paths which only a GPU's generators have."""

import flambeau
import torch
import torch.nn.functional as F
from torch import nn

from support import generators
from support.generators import attend, randoms


def attention(dtype, queries, keys, width, function=attend):
    shapes = (2, 4, queries, width), (2, 2, keys, width), (2, 2, keys, width)
    return function, tuple(x.to(dtype) for x in randoms(*shapes))


def attend_with_mask(q, k, v):
    mask = (
        torch.arange(k.size(2)) % 5 > torch.arange(q.size(2))[:, None] % 6
    )  # Some rows are empty.
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def paged_attention(dtype, target, heads, key_heads, width):
    """Two layers, whose queries are of the pages' type. The second has keys and values swapped."""

    def forward(cache, sequences, counts, q, kv):
        step = flambeau.nn.CacheStep(cache, sequences, counts, q.shape[0], dtype)
        return [step.attention(i, q, kv[i], kv[1 - i]) for i in range(2)]

    module, spec = flambeau.nn.Module(), flambeau.nn.spec
    module.forward = forward
    specs = {
        "cache": spec.Object(flambeau.nn.PagedCache),
        "sequences": spec.Tensor(["s"], "int64"),
        "counts": spec.Tensor(["s"], "int64"),
        "q": spec.Tensor(["t", heads, width], dtype),
        "kv": spec.Tensor([2, "t", key_heads, width], dtype),
    }
    return flambeau.nn.compile(module, {"forward": specs}, target=target)


def norms(x):
    return F.layer_norm(x, x.shape[1:]), x.half().softmax(1), x.amax(0), (x.half() + 1).float()


def orders(x):
    ties = (x * 3).round()
    return (
        ties.sort(dim=1, stable=True, descending=True),
        x.topk(5),
        x.median(1),
        x[:, :9].t().sort(0),
    )


def products(dtype):
    def function(a, b):
        return a @ b, F.linear(a, b.t().contiguous()), a[:3] @ b, F.linear(a[:1], a), a.t() @ a

    return function, tuple((x / 4).to(dtype) for x in randoms((70, 72), (72, 44)))


GPU_PROGRAMS = {
    "wide_rows": lambda: (norms, randoms((70, 768))),
    "wide_products": lambda: products(torch.float32),
    "half_products": lambda: products(torch.float16),
    "half_convolution": lambda: (
        nn.Conv2d(16, 24, 3, padding=1).bfloat16(),
        (torch.randn(2, 16, 9, 7).bfloat16(),),
    ),
    "float16_attention": lambda: attention(torch.float16, 70, 70, 128),
    "bfloat16_attention": lambda: attention(torch.bfloat16, 19, 75, 20, attend_with_mask),
    "decoding": lambda: attention(torch.float32, 1, 2000, 16, attend_with_mask),
    "half_decoding": lambda: attention(torch.bfloat16, 2, 500, 64, attend_with_mask),
    "short_orders": lambda: (orders, randoms((40, 37))),
    "long_orders": lambda: (orders, randoms((2, 5001))),
}
ALL_PROGRAMS = [*generators.PROGRAMS, *GPU_PROGRAMS]


def program(name):
    return GPU_PROGRAMS[name]() if name in GPU_PROGRAMS else generators.program(name)
