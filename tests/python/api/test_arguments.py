"""All that an export fixed about its arguments is checked, and results keep their fields."""

import collections
import copy
import dataclasses
import enum
import pickle
import types

import flambeau
import pytest
import torch
from support import Function, assert_same, check, compiled
from torch import nn, randn
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class Batch:
    features: torch.Tensor
    mask: torch.Tensor | None = None


@dataclasses.dataclass
class Found:
    values: torch.Tensor
    keys: torch.Tensor
    items: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    gain: float = dataclasses.field(repr=False)


class Mode(enum.Enum):
    UP, DOWN = 1, -1


class Scaled:
    def __init__(self, tensor, static):
        self.tensor, self.static = tensor, static


torch.export.register_dataclass(Batch, serialized_type_name="test.Batch")
torch.export.register_dataclass(Found)
pytree.register_constant(Options)
pytree.register_pytree_node(
    Scaled,
    lambda x: ([x.tensor], x.static),
    lambda children, static: Scaled(*children, static),
    flatten_with_keys_fn=lambda x: ([(pytree.GetAttrKey("tensor"), x.tensor)], x.static),
    serialized_type_name="test.Scaled",
)


def both_ways(function, args, folder):
    """Compiled from Python, and from a file."""
    program = torch.export.export(Function(function), args)
    program.example_inputs = None
    torch.export.save(program, folder / "m.pt2")
    return flambeau.compile(program), flambeau.compile(folder / "m.pt2")


def test_a_field_that_was_none_stays_none(tmp_path):
    def function(batch):
        return batch.features * (1 if batch.mask is None else batch.mask)

    x = randn(3)
    for model in both_ways(function, (Batch(x),), tmp_path):
        for make in Batch, dict, types.SimpleNamespace:
            assert_same([model(make(features=x)), model(make(features=x, mask=None))], [x, x])
            with pytest.raises(flambeau.InputError, match="mask"):
                model(make(features=x, mask=x))


def test_a_registered_constant_keeps_its_value():
    x = randn(3)
    model = check(lambda x, options: x * options.gain, (x, Options(2.0)))
    with pytest.raises(flambeau.InputError, match=r"2\.0.*as exported.*3\.0"):
        model(x, Options(3.0))


@pytest.mark.parametrize(
    ("static", "other"),
    [
        (2, 3),
        (2, 2.0),
        ("sum", "mean"),
        ([2], [3]),
        ((1, 2), (2, 1)),
        ({"a": 1}, {"a": 2}),
        tuple(Mode),
    ],
)
def test_a_containers_static_part_is_checked(static, other, tmp_path):
    x = randn(3)
    for model in both_ways(lambda s: s.tensor + 1, (Scaled(x, static),), tmp_path):
        assert_same(model(Scaled(x, copy.deepcopy(static))), x + 1)
        with pytest.raises(flambeau.InputError, match="as exported"):
            model(Scaled(x, other))


def test_a_static_object_is_compared_by_its_fields():
    x, static = randn(3), types.SimpleNamespace(dtype=torch.int8, table=torch.zeros(9999).numpy())
    model = flambeau.compile(Function(lambda s: s.tensor + 1), (Scaled(x, static),))
    other = copy.deepcopy(static)
    assert_same(model(Scaled(x, other)), x + 1)
    other.table[5000] = 1
    with pytest.raises(flambeau.InputError, match="as exported"):
        model(Scaled(x, other))


def test_a_named_tuple_goes_by_its_names():
    first, second = (collections.namedtuple("Pair", names) for names in ("a b", "b a"))
    a, b = randn(2, 3)
    assert_same(compiled(lambda p: p.a - p.b, first(a, b))(second(b, a)), a - b)


class Blend(nn.Linear):
    def forward(self, first, second):
        return first - 2 * second["x"] + self.bias


def test_one_example_tensor_may_serve_two_arguments():
    module, example, (a, b) = Blend(4, 4), randn(4), randn(2, 4)
    for examples in (example, {"x": example}), (module.bias, {"x": module.bias}):
        assert_same(flambeau.compile(module, examples)(a, {"x": b}), module(a, {"x": b}))


def test_an_export_that_merged_two_arguments_needs_them_equal():
    module, example, (a, b) = Blend(4, 4), randn(4), randn(2, 4)
    model = flambeau.compile(torch.export.export(module, (example, {"x": example})))
    assert_same(model(a, {"x": a}), module(a, {"x": a}))
    with pytest.raises(flambeau.InputError, match="one tensor was the example for both"):
        model(a, {"x": b})


def test_a_field_comes_before_a_method_of_its_name():
    x = randn(3)
    result = compiled(lambda x: Found(x + 1, x * 2), x)(x)
    for each in result, pickle.loads(pickle.dumps(result)), copy.deepcopy(result):
        assert_same((each.values, each.keys, each["keys"], each[0]), (x + 1, x * 2, x * 2, x + 1))
        assert each.items is None


def test_a_string_and_none_are_fixed_arguments():
    x = randn(3, 4)
    model = check(lambda x, how, mask: (getattr(x, how)(1), mask), (x, "sum", None))
    for call in (x, "mean", None), (x, "sum", x):
        with pytest.raises(flambeau.InputError, match="as exported"):
            model(*call)
