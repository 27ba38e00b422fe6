"""Each GPU generator, on OpenCL or else on the tests' target, cuda."""

import copy
import re

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import ERRORS, GPU_TARGET, assert_same, check, export, relative_error
from support.gpu_programs import ALL_PROGRAMS, program
from torch import nn


@pytest.mark.parametrize("name", ALL_PROGRAMS)
def test_each_generator_agrees_with_pytorch(name):
    if GPU_TARGET == "opencl" and name.startswith(("half", "float16", "wide")):
        pytest.skip("it is for tensor cores or wide loads")
    check(*program(name), target=GPU_TARGET)


@pytest.mark.parametrize("name", ["softmax", "long_rows", "matmul", "compaction"])
def test_sizes_may_change(name):
    function, inputs = program(name)
    fewer = inputs[0][..., :3, :] if name == "matmul" else inputs[0][:, :3]
    check(function, inputs, (fewer.contiguous(), *inputs[1:]), dynamic=True, target=GPU_TARGET)


def test_orders_keep_ties_and_put_nan_last_at_any_length():
    def orders(x):
        return x.sort(dim=1, stable=True), x.topk(2).values, x.kthvalue(2).values

    def values(length):
        special = torch.tensor([0.0, -0.0, 1, torch.inf, -torch.inf, torch.nan])
        return special[torch.randint(6, (3, length))]

    check(orders, *map(values, (5, 2, 33, 4097)), dynamic=True, target=GPU_TARGET)


def test_attention_in_halves_gives_equal_values_exactly_and_survives_outliers():
    q, k = torch.randn(2, 1, 2, 90, 32).bfloat16()
    q[0, 0, 3, 0], k[0, 1, 70, 5] = 1e15, -3e18
    v = torch.full_like(k, 1.9921875)
    assert check(F.scaled_dot_product_attention, (q, k, v), target=GPU_TARGET)(q, k, v).equal(v)


def test_no_kernel_takes_more_arguments_than_every_device_allows(cli):
    def wide(*parts):
        level = parts[:150]
        while len(level) > 1:  # A tree, all of which could be fused.
            level = [*map(torch.add, level[::2], level[1::2]), *level[len(level) // 2 * 2 :]]
        return torch.stack(parts), level[0]

    parts = tuple(torch.randn(3) for _ in range(200))
    check(wide, parts, target=GPU_TARGET)
    torch.export.save(export(wide, *parts), "m.pt2")
    heads = re.findall(
        r"void \w+_\d+\((.*)\)", cli(f"compile m.pt2 --target {GPU_TARGET} --emit source")
    )
    assert 50 < max(len(head.split(",")) for head in heads) <= 128


def test_a_failed_check_leaves_the_state_as_it_was():
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(4))

        def forward(self, i):
            return self.counts.index_add_(0, i, torch.ones(2)) + 0

    model = flambeau.compile(Tally(), (torch.tensor([0, 1]),), target=GPU_TARGET)
    with pytest.raises(flambeau.InputError, match="out of bounds"):
        model(torch.tensor([0, 4]))
    assert model(torch.tensor([3, 3])).tolist() == [0, 0, 0, 2]


def test_a_failed_check_on_the_device_is_an_input_error():
    table, good, bad = torch.randn(5, 3), torch.tensor([4, 0]), torch.tensor([1, 5])
    model = check(F.embedding, (good, table), target=GPU_TARGET)
    with pytest.raises(flambeau.InputError, match="5"):
        model(bad, table)
    assert_same(model(good, table), table[good])


def test_state_and_strided_inputs_are_written():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, 2))

        def forward(self, x):
            return self.total.add_(x.mul_(2)) + 1

    x, y = torch.ones(2, 3).t(), torch.ones(2, 3).t()
    model, module = flambeau.compile(Counter(), (x.clone(),), target=GPU_TARGET), Counter()
    for _ in range(2):
        assert_same((model(x), x), (module(y), y))


@pytest.mark.parametrize("quantize", ERRORS)
def test_quantised_layers_are_close(quantize):
    layers = nn.Sequential(nn.Conv1d(96, 70, 3, padding=1), nn.Linear(35, 20))
    x = torch.randn(3, 96, 35)
    exported = torch.export.export(layers, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    model = flambeau.compile(exported, quantize=quantize, target=GPU_TARGET)
    for batch in (x, x[:1]):
        assert 0 < relative_error(model(batch), layers(batch)) < 2 * ERRORS[quantize]


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(301, 70), (19, 301)), (nn.Conv2d(5, 20, 3), (2, 5, 9, 9))]
)
def test_medium_precision_multiplies_bfloat16(layer, shape):
    x, theirs = torch.randn(shape), copy.deepcopy(layer)
    theirs.weight.copy_(theirs.weight.bfloat16())
    model = flambeau.compile(layer, (x,), precision="medium", target=GPU_TARGET)
    assert_same(model(x), theirs(x.bfloat16().float()))


@pytest.mark.skipif(
    GPU_TARGET != "cuda" or not torch.cuda.is_available(), reason="it needs an NVIDIA card"
)
def test_cuda_tensors_stay_on_the_device_and_on_their_stream():
    layer, x = nn.Linear(512, 512), torch.randn(512, 512)
    model = flambeau.compile(layer, (x,), target="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        y = model(x.cuda() * 2), model(x.cuda().t())
        assert y[0].is_cuda
        assert_same([each.cpu() for each in y], [layer(x * 2), layer(x.t())])
        assert torch.cuda.memory_allocated() >= 2 * x.nbytes  # So `record_stream` knows them.
    with (
        pytest.raises(flambeau.UnsupportedError, match="being captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model(y[0])
