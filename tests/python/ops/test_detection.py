"""torchvision's operators, and resizing images of bytes."""

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import GPU_TARGET, TARGET, Function, assert_same, check, compiled
from torch import rand, randn
from torch.export import Dim
from torchvision import ops

TARGETS = [TARGET, GPU_TARGET]


def boxes(count, span=20):
    corners = rand(count, 2) * span - 2
    return torch.cat([corners, corners + rand(count, 2) * 9], 1)


def check_nms(threshold, *calls, target=TARGET):
    """From a module, since an export of the user's own asserts that two boxes are kept."""
    module = Function(lambda b, s: ops.nms(b, s, threshold))
    sizes = (({0: Dim.AUTO}, {0: Dim.AUTO}),)
    model = flambeau.compile(module, calls[0], None, sizes, target=target)
    for call in calls:
        assert_same(model(*call), module(*call))


@pytest.mark.parametrize("target", TARGETS)
def test_nms_keeps_the_same_boxes(target):
    calls = [(boxes(n), rand(n)) for n in (30, 0, 1, 2, 17, 700)]
    ties = boxes(50).round(), rand(50).round(decimals=1)
    same = torch.ones(5, 1) * torch.tensor([0, 0, 2, 2.0]), torch.ones(5)
    flat = torch.zeros(4, 4), rand(4)
    check_nms(0.3, *calls, ties, same, flat, target=target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.7])
def test_an_overlap_that_is_the_threshold(dtype, threshold):
    pair = torch.tensor([[0, 0, 10, 1], [0, 0, threshold * 10, 1]], dtype=dtype)
    check_nms(threshold, (pair, torch.tensor([2, 1], dtype=dtype)))


def test_an_export_of_the_users_own_keeps_its_assertion():
    check_nms(0.5, (boxes(2), rand(2)))
    model = check(lambda b, s: ops.nms(b, s, 0.5), (boxes(9), rand(9)))
    with pytest.raises(flambeau.InputError, match=">= 2"):
        model(boxes(1).expand(9, 4), rand(9))


def regions(count):
    odd = [[1, 3, 3, 3, 3], [0, 9, 9, 2, 2], [1, -50, -50, 90, 90], [0, 60, 60, 70, 70]]
    halves = [[0, -1, 1, 3, 5]]
    numbered = torch.cat([torch.randint(2, (count, 1)), boxes(count)], 1)
    return torch.cat([numbered, torch.tensor(odd + halves)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("ratio", "aligned"), [(2, True), (-1, True), (-1, False)])
def test_roi_align(ratio, aligned, target):
    def function(x, rois):
        return ops.roi_align(x, rois, (3, 2), 0.5, ratio, aligned)

    x = randn(2, 19, 8, 11)
    calls = (x, regions(9)), (x[..., :1, :1], regions(2)), (x, regions(0)[:0])
    check(function, *calls, dynamic=True, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_roi_pool(target):
    x = randn(2, 3, 8, 11)
    x[0, 0, 2, 2] = torch.nan
    check(lambda x, rois: ops.roi_pool(x, rois, (3, 2), 0.5), (x, regions(20)), target=target)


def test_a_region_of_an_image_that_is_not_there():
    x, rois = randn(2, 3, 8, 8), regions(1)
    model = compiled(lambda x, rois: ops.roi_align(x, rois, 2), x, rois)
    rois[0, 0] = 2
    with pytest.raises(flambeau.InputError, match="out of bounds"):
        model(x, rois)


@pytest.mark.parametrize("target", TARGETS)
def test_deformable_convolution(target):
    offsets = randn(2, 2 * 3 * 6, 4, 7) * 2
    offsets[0, :, 0] = torch.tensor([0, 1, -1, 1e6, -1e20, 3e9, 0.5])
    layer = ops.DeformConv2d(6, 4, (3, 2), (2, 1), (1, 0), (1, 2), groups=2)
    check(layer, (randn(2, 6, 7, 9), offsets, rand(2, 3 * 6, 4, 7)), target=target)
    layer = ops.DeformConv2d(20, 8, 3, padding=1, bias=False)
    check(layer, (randn(1, 20, 5, 5), randn(1, 18, 5, 5)), target=target)


def photograph(height, width):
    """With hard edges, where a cubic overshoots."""
    return (randn(1, 3, height, width) * 150 + 128).clamp(0, 255).byte()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("corners", [False, True])
def test_bytes_resize_to_the_same_bytes(mode, antialias, corners):
    def function(x):
        return F.interpolate(x, (24, 30), mode=mode, antialias=antialias, align_corners=corners)

    sizes = (37, 50), (48, 60), (24, 7), (5, 30), (12, 15), (2, 2), (300, 411)
    last = photograph(40, 9).contiguous(memory_format=torch.channels_last)
    check(function, *(photograph(*size) for size in sizes), last, dynamic=True)


@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_resize_by_a_factor(antialias):
    def function(x):
        return F.interpolate(x, scale_factor=(0.37, 1.7), mode="bicubic", antialias=antialias)

    check(function, photograph(50, 21), target=GPU_TARGET)


@pytest.mark.parametrize("ratio", [-1, 2])
def test_position_sensitive_pooling(ratio):
    given = torch.tensor([[0, 0.5, 1, 5, 6.5], [1, 2, 2, 4, 12], [1, -3, -2, 1, 1]])
    check(lambda x, r: ops.ps_roi_align(x, r, (2, 3), 0.75, ratio), (randn(2, 12, 9, 7), given))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1, 2, 16), (328,)),
        ((1, 1, 2, 6), (41, 141)),
        ((1, 1, 2, 2), (3, 41)),
        ((1, 1, 1, 2, 6), (2, 41, 141)),
    ],
)
def test_exact_nearest_resizing_where_a_centre_lies_on_an_edge(shape, size):
    check(lambda x: F.interpolate(x, size, mode="nearest-exact"), randn(shape))
