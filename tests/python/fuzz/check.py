"""Judges one program, and shrinks it if it fails."""

import flambeau
import torch

from fuzz.generate import Generator


def disturb(value, operands):
    """Adds noise the size of the rounding errors of one operator."""
    if not value.is_floating_point():
        return value
    scale = max(t.double().abs().max().item() for t in [value, *operands] if t.numel())
    noise = torch.randn(value.shape, dtype=torch.float64).sign() * torch.finfo(value.dtype).eps
    return (value.double() + noise * scale).to(value.dtype)


def allowances(program, arguments, name, wanted):
    """Estimates of how far rounding may move one result, made only as they are needed."""
    yield 0
    if not wanted.is_floating_point() or not any(s.inexact for s in program.pruned([name]).steps):
        return
    torch.manual_seed(0)
    for _ in range(8):
        spread = (
            (program.run(arguments, disturb=disturb)[name].double() - wanted.double()).abs().max()
        )
        yield (4 if wanted.itemsize == 2 else 32) * (spread or torch.finfo(wanted.dtype).eps)


def difference(program, model, call):
    """A result may be off by a few times what rounding does to it; an exact one, not at all."""
    arguments = program.arguments(call)
    expected = program.run(arguments)
    for name, actual in zip(program.outputs, model(*arguments), strict=True):
        wanted = expected[name]
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {actual.dtype}{[*actual.shape]}, not {wanted.dtype}{[*wanted.shape]}"
        error = (actual.double() - wanted.double()).abs().max()
        if not any(error <= allowed for allowed in allowances(program, arguments, name, wanted)):
            return f"{name} is off by {error:.3g} in call {call}, more than rounding explains"
    return None


def failure(program, kernels=None):
    """Says what went wrong, if anything did. Adds the kinds of kernel that ran to `kernels`."""
    try:
        exported = program.export()
    except Exception:
        return None
    try:
        model = flambeau.compile(exported, threads=2)
        if kernels is not None:
            kernels.update(name.rpartition("_")[0] for name in model._native.kernels)
        fault = difference(program, model, 0)
        if fault or all(leaf.shapes[0] == leaf.shapes[1] for leaf in program.leaves):
            return fault
        try:
            exported.module()(*program.arguments(1))
        except Exception:
            return None  # The export fixed a size.
        return difference(program, model, 1)
    except flambeau.Error as error:
        return f"{type(error).__name__}: {error}"


def shrink(program, fails=failure):
    """Drops later lines, and turns earlier ones into inputs, while the program still fails."""
    while True:
        candidates = [program.pruned([step.name]) for step in program.steps]
        candidates += [program.with_input_for(step) for step in program.steps[:-1]]
        size = len(program.steps), len(program.outputs)
        smaller = (c for c in candidates if (len(c.steps), len(c.outputs)) < size and fails(c))
        if (found := next(smaller, None)) is None:
            return program
        program = found


def report(seed, kernels=None):
    """The smallest failing form of the seed's program, or None if it passes."""
    program = Generator(seed).generate()
    if not failure(program, kernels):
        return None
    program = shrink(program)
    return f"# seed {seed}: {failure(program)}\n{program}"
