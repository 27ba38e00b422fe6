"""Judges one program, and shrinks it if it fails."""

import collections
import random
import re

import flambeau
import torch
from support import TARGET

from random_programs.data import huge
from random_programs.generate import Generator

MOST_UNEXPORTED = 0.02  # The share of programs that PyTorch may fail to export.


class NotExportedError(Exception):
    pass


def nudge(x):
    """Moves each float32 to a neighbour. Attention computes half types in float32."""
    if x.dtype != torch.float32:
        return x
    return x.nextafter(torch.randn(x.shape).sign() * torch.inf).where(x.isfinite() & (x != 0), x)


def with_noise(step, scope):
    """Adds noise the size of the rounding errors of one operator."""
    if "attention" in step.source:
        # Its scores are rounded too, and a softmax magnifies that by their size. One unit in the
        # last place of each operand does the same to them.
        nudged = scope | {name: nudge(scope[name]) for name in step.uses()}
        exec(step.source, nudged)
        scope[step.name] = nudged[step.name]
    else:
        exec(step.source, scope)
    value, operands = scope[step.name], [scope[name] for name in step.uses()]
    if value.is_floating_point():
        limits = torch.finfo(value.dtype)
        scale = max(
            [limits.tiny, *(t.double().abs().max() for t in [value, *operands] if t.numel())]
        )
        noise = torch.randn(value.shape, dtype=torch.float64).sign() * limits.eps * scale
        scope[step.name] = torch.empty_like(value).copy_(value.double() + noise)


def in_float64(step, scope):
    """Rounds only the step's result."""
    operands = {name: scope[name] for name in step.uses()}
    wide = scope | {name: x.double() for name, x in operands.items() if x.is_floating_point()}
    exec(step.source, scope)
    try:
        exec(re.sub(r"\.(half|bfloat16)\(\)", r"\g<0>.double()", step.source), wide)
    except RuntimeError:  # The step names a dtype.
        return
    scope[step.name] = torch.empty_like(scope[step.name]).copy_(wide[step.name])


def distance(actual, wanted):
    same = (actual == wanted) | (actual.isnan() & wanted.isnan())
    gap = (actual.double() - wanted.double()).abs().nan_to_num(torch.inf, torch.inf)
    return gap.masked_fill(same, 0)


def excess(program, calls, name, actual, wanted, where=...):
    """The error, if it is beyond a few times what rounding does. An exact result may have none."""
    error = distance(actual, wanted)[where]
    if not error.any():
        return None
    if wanted.is_floating_point() and any(s.inexact for s in program.pruned([name]).steps):
        torch.manual_seed(0)
        for attempt in range(8):
            spread = distance(program.play(calls, with_noise)[name], wanted).max()
            allowed = (4 if wanted.itemsize == 2 else 32) * (
                spread or torch.finfo(wanted.dtype).eps
            )
            if error.max() <= allowed:
                return None
            if attempt == 0:  # Eager may be the one that is off, as in a long sum of half types.
                precise = program.play(calls, in_float64)[name]
                error = error.minimum(distance(actual, precise)[where])
    return error.max()


def difference(program, model, calls):
    """Makes the last of the calls; the model has had the others."""
    expected = program.play(calls)
    for name, actual in zip(program.outputs, model(*calls[-1]), strict=True):
        wanted = expected[name]
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {actual.dtype}{[*actual.shape]}, not {wanted.dtype}{[*wanted.shape]}"
        if error := excess(program, calls, name, actual, wanted):
            return f"{name} is off by {error:.3g} in call {len(calls)}, more than rounding explains"
    return None


def leak(program, model):
    """Makes one element of an input huge. What does not depend on it must stay as it was."""
    floats = [i for i, leaf in enumerate(program.inputs()) if leaf.dtype.is_floating_point]
    if not floats:
        return None
    chooser, call = random.Random(0), program.arguments(0)
    chosen = max(floats, key=lambda i: call[i].numel())
    place = tuple(chooser.randrange(size) for size in call[chosen].shape)

    def changed(value):
        arguments = program.arguments(0)
        arguments[chosen][place] = value
        return arguments

    large = huge(call[chosen].dtype)
    before = program.play([call])
    try:
        afters = [program.play([changed(value)]) for value in (large, -large, torch.nan)]
    except (RuntimeError, IndexError):  # A size depends on the element.
        return None
    model.reset()
    for name, actual in zip(program.outputs, model(*changed(large)), strict=True):
        wanted = before[name]
        if any(after[name].shape != wanted.shape for after in afters):
            continue
        independent = torch.stack([after[name] == wanted for after in afters]).all(0)
        if error := excess(program, [call], name, actual, wanted, independent):
            source = f"{program.inputs()[chosen].name}{[*place]}"
            return f"{name} moves by {error:.3g} with {source}, where it does not depend on that"
    return None


def may_refuse(program, exported, error):
    """Whether an InputError in the second call is what the docs promise."""
    if "memory layout" in str(error):
        return any("# A view or a copy." in step.source for step in program.steps)
    recorded = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    for name, given in zip(exported.graph_signature.user_inputs, program.arguments(1), strict=True):
        sizes = zip(recorded[name].shape, given.shape, strict=True)
        if any(str(fixed).isdigit() and fixed != size for fixed, size in sizes):
            return True  # The export fixed a size, which its own module may forget to check.
    try:
        exported.module()(*program.arguments(1))
    except Exception:
        return True  # A guard of the export fails.
    return False


def judge(program, kernels):
    try:
        exported = program.export()
    except Exception as error:
        raise NotExportedError from error
    try:
        model = flambeau.compile(exported, target=TARGET, threads=2)
        kernels.update(name.rpartition("_")[0] for name in model._native.kernels)
        calls = [program.arguments(0), program.arguments(1)]
        if fault := difference(program, model, calls[:1]):
            return fault
        try:
            fault = difference(program, model, calls)
        except flambeau.InputError as error:
            if not may_refuse(program, exported, error):
                raise
        return fault or leak(program, model)
    except flambeau.Error as error:
        return f"{type(error).__name__}: {error}"


def failure(program):
    """Says what went wrong, if anything did."""
    try:
        return judge(program, collections.Counter())
    except NotExportedError:
        return None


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


class Campaign:
    """Judges the programs of some seeds, and counts what became of them."""

    def __init__(self):
        self.checked = self.failed = self.unexported = 0
        self.kernels = collections.Counter()

    def report(self, seed):
        """The smallest failing form of the seed's program, or None if it passes."""
        program = Generator(seed).generate()
        try:
            fault = judge(program, self.kernels)
        except NotExportedError:
            self.unexported += 1
            return None
        self.checked += 1
        if not fault:
            return None
        self.failed += 1
        program = shrink(program)
        return f"# seed {seed}: {failure(program) or fault}\n{program}"

    def exports_enough(self):
        return self.unexported <= max(MOST_UNEXPORTED * self.checked, 3)

    def __str__(self):
        return (
            f"{self.failed} of {self.checked} programs failed, and {self.unexported} more did not "
            f"export; kernels: {dict(self.kernels.most_common())}"
        )
