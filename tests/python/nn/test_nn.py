"""flambeau.nn against torch.nn."""

import subprocess
from pathlib import Path

import flambeau
import numpy as np
import pytest
import safetensors.torch
import torch
from flambeau import nn
from flambeau.nn import functional as F
from flambeau.nn import spec
from support import assert_same

NATIVE = Path(__file__).with_name("without_torch") / "tally.c"


def traced(function, *specs):
    module = nn.Module()
    module.forward = lambda **inputs: function(*inputs.values())
    return nn.compile(module, {"forward": {f"x{i}": each for i, each in enumerate(specs)}})


def like(x):
    return spec.Tensor([spec.Size("n", min=1), *x.shape[1:]], str(x.dtype).removeprefix("torch."))


LAYERS = {
    "Linear": ((6, 20), (3, 6)),
    "Conv1d": ((4, 6, 3, 2, 1), (2, 4, 9)),
    "Conv2d": ((4, 6, (3, 2), 1, 1, 2, 2), (2, 4, 9, 8)),
    "LayerNorm": (((5, 6),), (3, 5, 6)),
    "RMSNorm": ((6,), (3, 6)),
    "GroupNorm": ((2, 4), (3, 4, 5)),
    "GELU": (("tanh",), (3, 6)),
    "SiLU": ((), (3, 6)),
    "ReLU": ((), (3, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_loads_its_namesakes_weights_and_agrees(name):
    arguments, shape = LAYERS[name]
    ours, theirs = (n.Sequential(getattr(n, name)(*arguments)) for n in (nn, torch.nn))
    for parameter in theirs.parameters():
        parameter.normal_()
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(shape)
    model = nn.compile(ours, {"forward": {"x": like(x)}})
    for rows in (x, x[:1]):
        assert_same(model(rows), theirs(rows))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 - x / 2 + 3 * x**2 - 2 / x, 2**x, x // 0.3, x % 0.7, -x.abs().sqrt()),
        lambda x: (x.shape[0] / x, x.shape[0] ** x, x.shape[0] // (x.abs() + 1), x.shape[0] != x),
        lambda x: (
            3 % x,
            True & (x > 0),
            False | (x > 0),
            x * (10 // x.shape[0]) * 2 ** x.shape[0],
        ),
        lambda x: (x @ x.transpose(1, 2), (x > 0) & ~(x >= 1), x == x[:1], x.maximum(x[0])),
        lambda x: (x[:, 1], x[..., ::2], x[None, :, -3:, None], x[x.argmax(1)[0] % 1]),
        lambda x: (x.sum(), x.mean((0, 2), True), x.amax(1), x.cumsum(2), x.clamp(min=0)),
        lambda x: (x.reshape(x.shape[0] * 2, -1), x.permute(2, 0, 1).flatten(1), x.chunk(4, 2)),
        lambda x: (x.unsqueeze(1).expand(-1, 2, -1, -1), x[:, :1].squeeze(1), x.split([1, 3], 1)),
        lambda x: {"size": x.shape[0] + 1, "nothing": None, "scaled": x / x.shape[0]},
    ],
)
def test_tensor_methods_mean_what_torchs_do(function):
    x = torch.randn(3, 4, 6)
    ours, theirs = traced(function, like(x))(x), function(x)
    assert_same(ours, theirs)


def test_functions_mean_what_torchs_do():
    def function(f, whole, x):
        attended = f.scaled_dot_product_attention(x, x[:, :1], x[:, 1:], is_causal=True)
        joined = whole.cat([x, f.pad(x, (0, 0, 1, 2))], 2), whole.stack([x, x], 1)
        pools = f.max_pool2d(x, 2), f.avg_pool2d(x, 3, 1, 1)
        return attended, joined, pools, f.log_softmax(x, 1), whole.where(x > 0, x, 2.0)

    x = torch.randn(3, 2, 5, 8)
    model = traced(lambda x: function(F, F, x), like(x))
    assert_same(model(x), function(torch.nn.functional, torch, x))


def test_ints_and_tuples_are_arguments():
    pair = spec.Tuple(spec.Tensor(["n"]), spec.Tensor(["n"]))
    model = traced(lambda both, k: (both[0] + both[1])[:k] + F.arange(k), pair, spec.Int())
    x = np.ones(4, np.float32)
    assert model((x, x), 3).tolist() == [2, 3, 4]
    with pytest.raises(flambeau.InputError, match="to match axis 0"):
        model((x, x[:2]), 2)


def test_weights_load_from_safetensors_of_another_width(tmp_path):
    theirs = torch.nn.Embedding(9, 4).bfloat16()
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    ours = nn.Embedding(9, 4)
    ours.load_state_dict(tmp_path)
    ids = torch.tensor([8, 0, 3])
    model = nn.compile(ours, {"forward": {"indices": like(ids)}})
    assert_same(model(ids), theirs(ids).float())
    with pytest.raises(flambeau.InputError, match=r"(?s)out of bounds.*test_nn\.py"):
        model(ids + 1)


def test_weights_that_do_not_fit_change_nothing():
    layer, weight = nn.Linear(2, 3), np.ones((3, 2), np.float32)
    with pytest.raises(
        flambeau.InputError, match=r"\['bias'\] are missing, \['bais'\] are unknown"
    ):
        layer.load_state_dict({"weight": weight, "bais": weight[:, 0]})
    with pytest.raises(flambeau.InputError, match=r"'bias': expected the shape \[3\]"):
        layer.load_state_dict({"weight": weight, "bias": weight[0]})
    with pytest.raises(flambeau.InputError, match="'weight' has no data"):
        nn.compile(layer, {"forward": {"x": spec.Tensor([1, 2])}})


def test_methods_store_their_weights_once(tmp_path):
    layer = nn.Linear(512, 512, bias=False)
    layer.load_state_dict({"weight": torch.randn(512, 512)})
    layer.twice = lambda x: layer(layer(x))
    specs = {"x": spec.Tensor(["n", 512])}
    nn.compile(layer, {"forward": specs, "twice": specs}).save(tmp_path / "m.flam")
    assert (tmp_path / "m.flam").stat().st_size < 1.25 * 512 * 512 * 4
    model, x = flambeau.load(tmp_path / "m.flam"), torch.randn(2, 512)
    assert torch.equal(model.twice(x), model.session()(model(x)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.reshape(5, 2), "12|10"),
        (lambda x: x @ x, "3.*4|4.*3"),
        (lambda x: x + x[:2], "3.*2|2.*3"),
        (lambda x: F.cat([x, x[:, :2]]), "4.*2|2.*4"),
        (lambda x: x[3], "3"),
        (lambda x: x.permute(0, 0), "ax[ie]s"),
        (lambda x: x.split([1, 1]), "2|3"),
        (lambda x: x if x.sum() > 0 else -x, "not known until"),
        (lambda x: nn.compute([4], lambda i: x.at(i, i)), "may be outside axis 0"),
    ],
)
def test_a_wrong_program_is_refused(function, message):
    with pytest.raises(flambeau.Error, match=message):
        traced(function, spec.Tensor([3, 4]))


def blur(x, radius=1):
    def element(i, j):
        total = nn.reduce([2 * radius + 1], lambda k: x.at(i, j + k - radius, otherwise=0))
        return (total / (2 * radius + 1) + i).tanh()

    return nn.compute(x.shape, element)


@torch.library.custom_op("tests::blur", mutates_args=())
def torch_blur(x: torch.Tensor, radius: int = 1) -> torch.Tensor:
    means = torch.nn.functional.avg_pool1d(x, 2 * radius + 1, 1, radius)
    return (means + torch.arange(len(x))[:, None]).tanh()


@torch.library.custom_op("tests::reverse", mutates_args=())
def torch_reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().flip(0).reshape(x.shape)


torch_blur.register_fake(lambda x, radius=1: torch.empty_like(x))
torch_reverse.register_fake(torch.empty_like)


def test_an_index_expression_is_fused():
    x = torch.randn(3, 20)
    model = traced(lambda x: blur(x) * 2, like(x))
    assert_same(model(x), torch_blur(x) * 2)
    assert len(model._native.kernels) == 1


def test_an_exported_custom_operator_takes_either_kind_of_definition(tmp_path):
    class Uses(torch.nn.Module):
        def forward(self, x):
            return torch_reverse(torch_blur(x.sin()) + torch_blur(x, 2)) * 3

    include = Path(flambeau.__file__).with_name("include")
    command = ["cc", "-fPIC", f"-I{include}", "-c", NATIVE, "-o", tmp_path / "tally.o"]
    subprocess.run(command, check=True)
    reverse = nn.Extern("reverse", tmp_path / "tally.o")
    operators = {
        "tests::blur": blur,
        "tests::reverse": lambda x: reverse(x, returns=spec.Tensor(x.shape)),
    }
    x = torch.randn(3, 20)
    model = flambeau.compile(Uses(), (x,), None, [{0: torch.export.Dim.AUTO}], operators=operators)
    assert_same(model(x[:2]), Uses()(x[:2]))
    with pytest.raises(flambeau.UnsupportedError, match=r"(?s)tests\.blur.*`operators`"):
        flambeau.compile(Uses(), (x,))


def test_a_missing_c_function_is_named():
    with pytest.raises(flambeau.Error, match="lacks reversed"):
        traced(lambda x: nn.Extern("reversed", NATIVE)(x), spec.Tensor([1]))


def test_a_reduction_of_negative_extent_is_empty():
    def sums(x):
        return nn.compute([100], lambda i: nn.reduce([i - 3], lambda k: x.at(k)))

    result = traced(sums, spec.Tensor([100], "float32"))(x0=np.ones(200, "f")[100:])
    assert result.tolist() == [max(i - 3, 0) for i in range(100)]


def test_a_compute_inside_another_keeps_the_outer_index():
    def products(x):
        return nn.compute([8], lambda i: nn.compute([8], lambda j: x.at(i) * x.at(j)).at(0))

    def sums(x):
        return nn.compute([8], lambda i: nn.compute([8], lambda j: x.at(i) * x.at(j)).sum().at())

    x, eight = np.arange(2, 10, dtype="f"), spec.Tensor([8], "float32")
    assert traced(products, eight)(x0=x).tolist() == (x * x[0]).tolist()
    with pytest.raises(flambeau.Error, match="can only be read by element"):
        traced(sums, eight)
