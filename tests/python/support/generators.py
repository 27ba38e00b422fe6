"""A program for each generator, for the targets that are too slow to run every test."""

import torch
import torch.nn.functional as F
from torch import nn


def randoms(*shapes):
    return tuple(map(torch.randn, shapes))


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def convolutions():
    depthwise = nn.Conv2d(8, 8, 3, 2, groups=8)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), depthwise, nn.MaxPool2d(2))


def scatter(x, rows):
    return x.index_add(0, (rows[:, 0] > 0).long(), rows)


def factorise(a):
    positive = a @ a.mT + torch.eye(9)
    return torch.linalg.inv(positive), torch.linalg.cholesky(positive), torch.linalg.svdvals(a)


def narrow(x):
    return x.to(torch.float8_e5m2).float(), (x.abs() * 1e9).to(torch.uint32).long() % 7


PROGRAMS = {
    "pointwise": lambda: (lambda x, y: F.gelu(x.t().half() * y.bfloat16()), (37, 9), (37,)),
    "softmax": lambda: (lambda x: x.softmax(1) + x.log_softmax(0), (70, 45)),
    "layer_norm": lambda: (lambda x: F.layer_norm(x * 3 + 100, (300,)), (5, 300)),
    "long_rows": lambda: (lambda x: (x.mean(1), x.argmax(), (x > 0).cumsum(1)), (2, 17000)),
    "matmul": lambda: (lambda a, b: (a @ b).relu() + 1, (2, 70, 21), (2, 21, 67)),
    "gemv": lambda: (lambda x, w: (F.linear(x, w), x[:, :33] @ w), (2, 130), (33, 130)),
    "convolution": lambda: (convolutions(), (2, 3, 11, 9)),
    "attention": lambda: (attend, (1, 2, 70, 20), (1, 1, 70, 20), (1, 1, 70, 24)),
    "compaction": lambda: (lambda x: x.masked_select(x > 0), (7, 90)),
    "scatter": lambda: (scatter, (3, 40), (9, 40)),
    "sort": lambda: (lambda x: x.sort(1), (3, 300)),
    "fft": lambda: (lambda x: (torch.fft.rfft(x), torch.fft.ifft(x, dim=0)), (19, 60)),
    "factorisations": lambda: (factorise, (2, 9, 9)),
    "storage": lambda: (narrow, (50,)),
    "special": lambda: (lambda x: (x.digamma(), x.tanh().erfinv(), x.double().sigmoid()), (50,)),
}


def program(name):
    function, *shapes = PROGRAMS[name]()
    return function, randoms(*shapes)
