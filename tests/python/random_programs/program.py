"""A random program is Python source, so a failure prints as something that can be run."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch.export import Dim

from random_programs.data import data


def cond(predicate, then, otherwise, operands):
    return (then if predicate else otherwise)(*operands)


def while_loop(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return carried


@dataclass(frozen=True)
class Leaf:
    """An input, a weight or a state, with its shape and its layout in each of the two calls."""

    name: str
    shapes: tuple
    dtype: torch.dtype
    role: str = "input"
    style: str = "normal"
    layouts: tuple = ("contiguous", "contiguous")

    def recipe(self, call):
        seed = int(self.name[1:]) + (1000 * call if self.role == "input" else 0)
        return seed, self.shapes[call], self.dtype, self.style, self.layouts[call]

    def value(self, call):
        return data(*self.recipe(call))


@dataclass(frozen=True)
class Step:
    """A line that defines `name`. An inexact one may round differently in two right programs."""

    name: str
    source: str
    inexact: bool

    def uses(self):
        return set(re.findall(r"\bv\d+\b", self.source)) - {self.name}


@dataclass
class Program:
    leaves: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def inputs(self):
        return [leaf for leaf in self.leaves if leaf.role == "input"]

    def arguments(self, call):
        return tuple(leaf.value(call) for leaf in self.inputs())

    def scope(self):
        """PyTorch's own `cond` and `while_loop` would compile something on each eager call."""
        stored = {leaf.name: leaf.value(0) for leaf in self.leaves if leaf.role != "input"}
        names = {"torch": torch, "F": torch.nn.functional, "cond": cond, "while_loop": while_loop}
        return {"__name__": __name__, **names, **stored}

    def run(self, arguments, scope, execute=None):
        """Gives every value by name. `execute` takes the place of exec for each inexact step."""
        scope = dict(scope)
        scope.update(zip((leaf.name for leaf in self.inputs()), arguments, strict=True))
        for step in self.steps:
            if execute and step.inexact:
                execute(step, scope)
            else:
                exec(step.source, scope)
        return scope

    def play(self, calls, execute=None):
        """Makes the calls in turn, from the first state, and gives the values of the last."""
        scope = self.scope()
        return [self.run(arguments, scope, execute) for arguments in calls][-1]

    def export(self):
        program, scope = self, self.scope() | {"cond": torch.cond, "while_loop": torch.while_loop}

        class Module(torch.nn.Module):
            def forward(self, *arguments):
                values = program.run(arguments, scope | dict(self.named_buffers()))
                return [values[name] for name in program.outputs]

        module = Module()
        for leaf in self.leaves:
            if leaf.role == "state":
                module.register_buffer(leaf.name, scope[leaf.name])
        shapes = tuple(
            [Dim.STATIC if a == b else Dim.AUTO for a, b in zip(*leaf.shapes, strict=True)]
            for leaf in self.inputs()
        )
        return torch.export.export(module, self.arguments(0), dynamic_shapes=(shapes,))

    def pruned(self, outputs):
        live, steps = set(outputs), []
        for step in reversed(self.steps):
            if step.name in live:
                live |= step.uses()
                steps.insert(0, step)
        return Program([leaf for leaf in self.leaves if leaf.name in live], steps, list(outputs))

    def with_input_for(self, step):
        values = [self.play([self.arguments(call)])[step.name] for call in (0, 1)]
        leaf = Leaf(step.name, tuple(tuple(value.shape) for value in values), values[0].dtype)
        steps = [other for other in self.steps if other != step]
        return replace(self, leaves=[*self.leaves, leaf], steps=steps).pruned(self.outputs)

    def __str__(self):
        lines = [
            f"{leaf.name} = data{leaf.recipe(0)}  # {leaf.role}"
            + (f"; data{leaf.recipe(1)} in the second call" if leaf.role == "input" else "")
            for leaf in self.leaves
        ]
        lines += [step.source for step in self.steps]
        return "\n".join([*lines, f"outputs = [{', '.join(self.outputs)}]"])
