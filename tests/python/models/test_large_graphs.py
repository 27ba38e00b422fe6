"""Shapes of graph whose kernels could outgrow the program. benchmarks/scaling.py times them."""

import torch
from support import check
from torch import randn


def test_following_pointers_many_times():
    def function(p):
        for _ in range(40):
            p = p[p]
        return p

    check(function, torch.randperm(4096))


def test_an_integer_stencil_many_times():
    def function(p):
        for _ in range(40):
            p = p.roll(1) ^ p.flip(0)
        return p

    check(function, torch.randperm(67))


def test_joining_more_parts_than_one_kernel_takes():
    def function(x):
        parts = [x[: i % 3] + i for i in range(70)]
        return torch.cat(parts), torch.stack([x * i for i in range(33)], 1)

    check(function, randn(4, 5), randn(7, 3), dynamic=True)
