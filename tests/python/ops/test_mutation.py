"""Views, writes and state."""

import flambeau
import numpy as np
import pytest
import torch
from support import Function, assert_same, check, compiled
from torch import randn, tensor


def test_a_write_through_a_view_reaches_its_base_and_no_copy():
    def function(x):
        y = x * 2
        before, row = y.clone(), y[1]
        y.t()[::2].add_(10)
        y.view(-1)[:2].zero_()
        y.diagonal().neg_()
        return before, row, y

    check(function, randn(3, 4))


def test_reshape_aliases_only_where_pytorch_does():
    def function(x):
        y = x + 1
        y.reshape(-1).mul_(2)
        y.t().reshape(-1).mul_(3)
        y.to(torch.float32).add_(1)
        y.to(torch.float32, copy=True).add_(5)
        return y

    check(function, randn(3, 4))


def after_reshape(x):
    y = x + 1
    y.reshape(-1).mul_(2)
    return y


def after_contiguous(x):
    y = x.t().relu()
    z = y.contiguous()
    y.add_(1)
    return z * 2


def inside_a_wrapper(x):
    with torch.enable_grad():
        return after_reshape(x.clone())


@pytest.mark.parametrize(
    "function",
    [
        after_reshape,
        after_contiguous,
        inside_a_wrapper,
        lambda x: x.flatten().add_(1) * 2,
        lambda x: (x * 2).sin().as_strided((2, 2), (1, 2)),
        lambda x: x + (x * 2).stride(0) + (x - 1).resize_(5).sum(),
    ],
)
def test_strides_that_decide_the_meaning_must_be_the_examples(function):
    model = check(function, randn(3, 4))
    with pytest.raises(flambeau.InputError, match="memory layout"):
        model(randn(4, 3).t())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1).reshape(-1).mul_(2),
        lambda x: (x + 1).contiguous().view(-1).relu_(),
        lambda x: after_reshape(x @ x.t()),
        lambda x: (x + 1).float().add_(2).t(),
    ],
)
def test_any_strides_serve_where_they_decide_nothing(function):
    check(function, randn(3, 4), randn(4, 3).t(), randn(3, 8)[:, ::2])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, values, places: torch.topk(x, 1, out=(values, places)),
        lambda x, values, places: torch.max(x, 1, keepdim=True, out=(values, places)),
        lambda x, values, places: torch.sort(x[:, :1], out=(values, places)),
        lambda x, values, places: torch.cummax(x[:, 0], 0, out=(values[:, 0], places[:, 0])),
        lambda x, values, places: torch.aminmax(x[1:], dim=1, out=(values[1:, 0], x[0, :2])),
    ],
)
def test_every_out_tensor_is_written_though_no_result_is_used(write):
    def function(x, values, places):
        write(x, values, places)
        return x + 1

    check(function, (randn(3, 5), torch.zeros(3, 1), torch.zeros(3, 1, dtype=torch.long)))


@pytest.mark.parametrize("either", [torch.flatten, torch.Tensor.contiguous])
def test_a_size_of_one_may_not_turn_a_written_copy_into_a_view(either):
    def function(x):
        y = (x + 1).mT
        either(y).mul_(2)
        return y

    model = check(function, randn(2, 3, 4), randn(1, 5, 2), dynamic=True)
    with pytest.raises(flambeau.InputError, match="memory layout"):
        model(randn(2, 1, 4))


def test_an_example_may_be_a_view():
    sizes = [torch.export.Dim.AUTO] * 2
    module, x = Function(lambda x: x.reshape(-1) * 2), randn(3, 5)
    program = torch.export.export(module, (randn(6, 9)[:, 1:],), dynamic_shapes=((sizes,),))
    assert_same(flambeau.compile(program)(x), module(x))


def test_a_resize_keeps_the_order_of_the_storage():
    check(lambda x: (x + 1).t().resize_(5) * 2, randn(3, 4))


def test_a_write_reaches_the_caller_whatever_its_strides():
    def function(x, y):
        x[1:] = x[:-1].clone()
        return torch.add(x, 1, out=y)

    check(function, (randn(4, 3), randn(4, 3)), (randn(3, 4).t(), randn(4, 6)[:, ::2]))


def test_a_written_input_must_be_writable_and_alone():
    model = compiled(lambda x, y: x.add_(y), randn(3), randn(3))
    x, frozen = randn(3), np.zeros(3, np.float32)
    frozen.flags.writeable = False
    for inputs, message in [
        ((x, x), "shares memory"),
        ((frozen, x), "read-only"),
        ((x[:1].expand(3), randn(3)), "share memory"),
    ]:
        with pytest.raises(flambeau.InputError, match=message):
            model(*inputs)


def test_outputs_never_alias_inputs():
    x = randn(3)
    first, second = compiled(lambda x: (x, x), x)(x)
    assert len({x.data_ptr(), first.data_ptr(), second.data_ptr()}) == 3


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 2))
        self.register_buffer("length", tensor([0]))

    def forward(self, row):
        self.rows.index_copy_(0, self.length, row)
        self.length += 1
        return self.rows.sum(0)


def test_each_session_has_its_own_state():
    row = torch.ones(1, 2)
    model = check(Cache(), row, row, row)
    session = model.session()
    assert session(row).tolist() == [1, 1]
    assert model(row).tolist() == [4, 4]
    with pytest.raises(flambeau.InputError, match="between 0 and 3, got 4"):
        model(row)
    model.reset()
    assert model(row).tolist() == [1, 1]
    assert session(row).tolist() == [2, 2]


def test_batch_norm_in_training_updates_its_statistics():
    def function(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    check(function, (randn(5, 3, 2), randn(3), torch.rand(3)))


def test_a_written_input_may_interleave_with_another_that_it_does_not_meet():
    model = compiled(lambda x, y: x.add_(y), randn(3, 4), randn(3, 4))
    for split in (lambda z: z.chunk(2, 1)), (lambda z: (z[:, ::2], z[:, 1::2])):
        ours = randn(3, 8)
        theirs = ours.clone()
        model(*split(ours))
        torch.Tensor.add_(*split(theirs))
        assert_same(ours, theirs)
    with pytest.raises(flambeau.InputError, match="shares memory"):
        model(ours[:, :4], ours[:, 3:7])
