"""A random program is Python source, so a failure prints as something that can be run."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch.export import Dim


def data(seed, shape, dtype):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    low = 0 if dtype in (torch.bool, torch.uint8) else -9
    return torch.randint(low, 2 if dtype == torch.bool else 10, shape, generator=generator).to(
        dtype
    )


@dataclass(frozen=True)
class Leaf:
    """An input or a weight, with its shape in each of the two calls."""

    name: str
    shapes: tuple
    dtype: torch.dtype
    is_weight: bool = False

    def value(self, call):
        return data(int(self.name[1:]), self.shapes[call], self.dtype)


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
        return [leaf for leaf in self.leaves if not leaf.is_weight]

    def arguments(self, call):
        return tuple(leaf.value(call) for leaf in self.inputs())

    def scope(self):
        weights = {leaf.name: leaf.value(0) for leaf in self.leaves if leaf.is_weight}
        return {"torch": torch, "F": torch.nn.functional, **weights}

    def run(self, arguments, scope=None, disturb=None):
        """Gives every value by name. `disturb` changes the result of each inexact step."""
        scope = dict(scope or self.scope())
        scope.update(zip((leaf.name for leaf in self.inputs()), arguments, strict=True))
        for step in self.steps:
            exec(step.source, scope)
            if disturb and step.inexact:
                scope[step.name] = disturb(scope[step.name], [scope[name] for name in step.uses()])
        return scope

    def export(self):
        program, scope = self, self.scope()

        class Module(torch.nn.Module):
            def forward(self, *arguments):
                values = program.run(arguments, scope)
                return [values[name] for name in program.outputs]

        shapes = tuple(
            [Dim.STATIC if a == b else Dim.AUTO for a, b in zip(*leaf.shapes, strict=True)]
            for leaf in self.inputs()
        )
        return torch.export.export(Module(), self.arguments(0), dynamic_shapes=(shapes,))

    def pruned(self, outputs):
        live, steps = set(outputs), []
        for step in reversed(self.steps):
            if step.name in live:
                live |= step.uses()
                steps.insert(0, step)
        return Program([leaf for leaf in self.leaves if leaf.name in live], steps, list(outputs))

    def with_input_for(self, step):
        values = [self.run(self.arguments(call))[step.name] for call in (0, 1)]
        leaf = Leaf(step.name, tuple(tuple(value.shape) for value in values), values[0].dtype)
        steps = [other for other in self.steps if other != step]
        return replace(self, leaves=[*self.leaves, leaf], steps=steps).pruned(self.outputs)

    def __str__(self):
        lines = [
            f"{leaf.name} = data({leaf.name[1:]}, {leaf.shapes[0]}, {leaf.dtype})  # "
            + ("a weight" if leaf.is_weight else f"an input; {leaf.shapes[1]} in the second call")
            for leaf in self.leaves
        ]
        lines += [step.source for step in self.steps]
        return "\n".join([*lines, f"outputs = [{', '.join(self.outputs)}]"])
