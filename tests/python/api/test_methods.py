"""Several exported programs in one artifact."""

from pathlib import Path

import flambeau
import pytest
import safetensors.torch
import torch
from support import TARGET, assert_same
from torch import nn, randn


class Part(nn.Module):
    """One method of a module, as a module's `forward`."""

    def __init__(self, whole, name):
        super().__init__()
        self.whole, self.name = whole, name

    def forward(self, x):
        return getattr(self.whole, self.name)(x)


class Memory(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.linear = nn.Linear(256, 256)
        self.register_buffer("total", torch.ones(256, dtype=dtype))

    def encode(self, x):
        return self.linear(x).relu()

    def add(self, x):
        return self.total.add_(self.linear(x)[0]) * 1

    def halve(self, x):
        return self.total.div_(2) + x

    def read(self, x):
        return self.linear(x) * (self.total * 2)


def programs(whole, *names):
    return {name: torch.export.export(Part(whole, name), (randn(2, 256),)) for name in names}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_methods_share_the_buffers_of_their_module(dtype):
    whole, x = Memory(dtype), randn(2, 256)
    model = flambeau.compile(programs(whole, "read", "add", "halve"), target=TARGET)
    first = model.read(x)
    for name in "read", "add", "read", "halve", "add", "read":
        assert_same(getattr(model, name)(x), getattr(whole, name)(x))
    assert_same(model.session().read(x), first)
    with pytest.raises(flambeau.InputError, match="call read or add or halve"):
        model(x)


def test_the_buffers_of_two_modules_stay_apart():
    x, other = randn(2, 256), Memory()
    model = flambeau.compile(programs(Memory(), "add") | programs(other, "read"))
    model.add(x)
    assert_same(model.read(x), other.read(x))


def test_files_become_methods_with_equal_weights_stored_once(cli):
    whole, x = Memory(), randn(2, 256)
    for name, program in programs(whole, "encode", "read").items():
        torch.export.save(program, f"{name}.pt2")
    cli("compile forward=encode.pt2 read=read.pt2 -o m.flam")
    assert Path("m.flam").stat().st_size < 1.3 * whole.linear.weight.nbytes
    from_python = flambeau.compile({"forward": "encode.pt2", "read": Path("read.pt2")})
    for model in flambeau.load("m.flam"), from_python:
        assert_same((model(x), model.read(x)), (whole.encode(x), whole.read(x)))
    safetensors.torch.save_file({"x": x}, "in.safetensors")
    cli("run m.flam --method read --inputs in.safetensors -o out.safetensors")
    assert_same(safetensors.torch.load_file("out.safetensors")["output_0"], whole.read(x))

    assert "METHOD=FILE" in cli("compile encode.pt2 read.pt2 -o m.flam", status=2)
    assert "twice" in cli("compile a=encode.pt2 a=read.pt2 -o m.flam", status=1)
    assert "replace read.pt2" in cli("compile a=encode.pt2 b=read.pt2 -o read.pt2", status=1)
    Path("read.pt2").rename("lr=0.1.pt2")
    cli("compile lr=0.1.pt2 -o m.flam")


def test_bad_names_are_refused():
    (program,) = programs(Memory(), "encode").values()
    taken = [name for name in dir(flambeau.Model) + dir(flambeau.Session) if name[1] != "_"]
    for methods in {}, {1: program}, *({name: program} for name in ["", "main", *taken]):
        with pytest.raises(flambeau.InputError, match="method"):
            flambeau.compile(methods)
