"""Operands that do not suit each other, where the export does not tie their sizes together."""

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import compiled
from torch import randn, tensor
from torchvision import ops


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def operands(shapes):
    return [x if torch.is_tensor(x) else randn(x) for x in shapes]


def deform(x, offsets, mask):
    torch._check(x.shape[1] == 2 and offsets.shape[1] == 18)  # These decide the groups.
    return ops.deform_conv2d(x, offsets, torch.ones(3, 2, 3, 3), padding=1, mask=mask)


def attend(q, weight, bias):
    projection = torch.ones(8, 8), torch.ones(8)
    return torch._native_multi_head_attention(q, q, q, 8, 2, weight, bias, *projection)[0]


def segments(x, lengths):
    return torch.segment_reduce(x, "sum", lengths=lengths, axis=1)


IMAGE, EMPTY = (2, 3, 5, 6), (2, 3, 0, 6)
DEFORMED = [(3, 2, 6, 5), (3, 18, 6, 5), (3, 9, 6, 5)]
CASES = {
    "deform_conv2d": (
        deform,
        DEFORMED,
        [(400, 2, 6, 5), *DEFORMED[1:]],
        [DEFORMED[0], (3, 18, 4, 5), DEFORMED[2]],
        [*DEFORMED[:2], (3, 9, 6, 2)],
        [(3, 4, 6, 5), *DEFORMED[1:]],
    ),
    "roi_align": (
        lambda x, r: ops.roi_align(x, r, 2),
        [IMAGE, torch.zeros(2, 5)],
        [EMPTY, torch.zeros(2, 5)],
    ),
    "attention": (attend, [(2, 3, 8), (24, 8), (24,)], [(2, 3, 8), (20, 8), (24,)]),
    "segment_reduce": (
        segments,
        [(3, 4), indices(3, 2) + 2],
        [(5, 4), indices(3, 2) + 2],
        [(3, 5), indices(3, 2) + 2],
        [(3, 4), tensor([[5, -1]] * 3)],
    ),
    "embedding_bag": (
        lambda ids, table, offsets: F.embedding_bag(ids, table, offsets, mode="sum"),
        [indices(6), (5, 4), indices(2)],
        [indices(6), (5, 4), tensor([1, 2])],
    ),
    "interpolate": (lambda x: F.interpolate(x, (4, 4), mode="bilinear"), [IMAGE], [EMPTY]),
    "quantile": (lambda x: torch.quantile(x, 0.5, dim=1), [(3, 5)], [(3, 0)]),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2, padding=1), [IMAGE], [EMPTY]),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 2), [IMAGE], [EMPTY]),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        [IMAGE, (2, 4, 7, 2)],
        [EMPTY, (2, 4, 7, 2)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_call_that_pytorch_rejects_is_an_input_error(name):
    function, example, *wrong = CASES[name]
    model = compiled(function, *operands(example), dynamic=True)
    model(*operands(example))
    for shapes in wrong:
        with pytest.raises(flambeau.InputError):
            model(*operands(shapes))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, i, source: x.index_add(0, i, source), [(5, 4), indices(3), (3, 1)]),
        (lambda x, source: x.slice_scatter(source, 0, 0, 3), [(5, 4), (1, 4)]),
        (lambda x, weights: x.bincount(weights), [indices(5), (1,)]),
    ],
)
def test_an_operand_that_pytorch_does_not_broadcast_is_refused(function, shapes):
    with pytest.raises(flambeau.UnsupportedError):
        compiled(function, *operands(shapes))
