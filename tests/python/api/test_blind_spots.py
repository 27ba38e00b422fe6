"""What a module may depend on that its export does not record."""

import flambeau
import pytest
import torch
from support import Function, assert_same
from torch import nn, randn
from torch.export import Dim

BATCH = (({0: Dim("batch")},),)


def compiled(function, *args, dynamic_shapes=None):
    return flambeau.compile(Function(function), args, dynamic_shapes=dynamic_shapes)


@pytest.mark.parametrize("example", [randn(4, 3), torch.zeros(4, 3)])
@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x - x.mean(0) if x.shape[0] > 1 else x, 1),
        (lambda x: x * 2 if x.size(0) == 1 else x, 1),
        (lambda x: x.sum(0) if x.numel() else torch.ones(3), 0),
        (lambda x: x.sum(0) + 1 if x.shape[0] != 0 else x.sum(0), 0),
    ],
)
def test_a_size_that_takes_another_branch_is_refused(function, size, example, tmp_path):
    compiled(function, example, dynamic_shapes=BATCH).save(tmp_path / "model.flam")
    model = flambeau.load(tmp_path / "model.flam")
    for x in randn(1 - size, 3), randn(5, 3):
        assert_same(model(x), function(x))
    with pytest.raises(flambeau.InputError, match=f"another branch.*size {size} on axis 0"):
        model(randn(size, 3))


def test_a_branch_that_gives_the_same_is_taken_at_any_size_and_leaves_the_module_alone():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.sum(0) if x.shape[0] != 1 else x[0]
            return self.total + 1

    module = Counter()
    model = flambeau.compile(module, (randn(4, 3),), dynamic_shapes=BATCH[0])
    assert not module.total.any()
    x = randn(1, 3)
    assert_same(model(x), module(x))


def test_a_dict_in_another_order_is_refused_only_if_the_order_matters():
    a, b = torch.ones(1), torch.zeros(1)
    joined = compiled(lambda x: torch.cat([*x.values()]), {"a": a, "b": b})
    assert_same(joined({"a": b, "b": a}), torch.cat([b, a]))
    with pytest.raises(flambeau.InputError, match="in the order"):
        joined({"b": b, "a": a})
    for function in (lambda x: x["a"] - x["b"]), (lambda x: sum(x.values())):
        assert_same(
            compiled(function, {"a": a, "b": b})({"b": b, "a": a}), function({"a": a, "b": b})
        )


@pytest.mark.parametrize("fill", [torch.zeros, torch.ones])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_an_example_of_equal_integers_hides_no_order(fill, dtype):
    a, b = fill(2, 4, dtype=dtype).unbind()
    with pytest.raises(flambeau.InputError, match="in the order"):
        compiled(lambda x: torch.cat([*x.values()]), {"a": a, "b": b})({"b": b, "a": a})


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_looking_at_the_module_leaves_all_its_state_alone(in_inference_mode):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(2))
            self.totals = [torch.zeros(2)]

        def forward(self, x):
            return self.calls.add_(1) + self.totals[0].add_(x["a"]) + x["b"]

    with torch.inference_mode(in_inference_mode):
        x = {"a": randn(2), "b": randn(2)}
        assert_same(flambeau.compile(Counter(), (x,))(x), Counter()(x))


def test_keywords_that_are_walked_must_come_in_their_order():
    class Join(nn.Module):
        def forward(self, **parts):
            return torch.cat([*parts.values()])

    a, b = randn(2), randn(2)
    model = flambeau.compile(Join(), (), {"a": a, "b": b})
    assert_same(model(a=b, b=a), torch.cat([b, a]))
    with pytest.raises(flambeau.InputError, match="in the order"):
        model(b=b, a=a)


def test_a_branch_on_layout_is_refused_only_if_it_matters():
    turned = randn(3, 2).T
    with pytest.raises(flambeau.InputError, match="memory layout"):
        compiled(lambda x: x + x.is_contiguous(), randn(2, 3))(turned)
    harmless = compiled(lambda x: (x if x.is_contiguous() else x.contiguous()) + 1, randn(2, 3))
    assert_same(harmless(turned), turned + 1)


def test_a_write_to_a_contiguous_copy_never_reaches_the_callers_tensor():
    model, turned = compiled(lambda x: x.contiguous().add_(1), randn(2, 3)), torch.zeros(3, 2).T
    with pytest.raises(flambeau.InputError, match="memory layout"):
        model(turned)
    assert not turned.any()


def test_one_tensor_for_two_arguments_is_refused_only_if_the_module_can_tell():
    x, y = randn(3), randn(3)
    model = compiled(lambda a, b: a * 2 if a is b else a - b, x, y)
    assert_same(model(x, y), x - y)
    with pytest.raises(flambeau.InputError, match="tests for that"):
        model(x, x)
    assert_same(compiled(lambda a, b: a * 2 if a is b else a + b, x, y)(x, x), x * 2)


def test_a_seed_that_forward_sets_is_refused_if_it_draws():
    def seeded(draw):
        return lambda x: torch.random.manual_seed(0) and x + draw(3)

    torch.manual_seed(0)
    with pytest.raises(flambeau.UnsupportedError, match="sets a seed"):
        compiled(seeded(torch.randn), randn(3))
    assert_same(compiled(seeded(torch.ones), randn(3))(torch.zeros(3)), torch.ones(3))


def test_a_gradient_inside_forward_is_refused_by_name():
    # An older torch fails to export it, and gives no reason.
    with pytest.raises(flambeau.UnsupportedError, match=r"torch\.func\.grad|export the module: $"):
        compiled(torch.func.grad(lambda x: x.sin().sum()), randn(3))
