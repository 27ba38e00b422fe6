"""Grows a program a line at a time. A line that PyTorch rejects is dropped."""

import contextlib
import math
import random

import torch

from random_programs.data import LAYOUTS, STYLES
from random_programs.program import Leaf, Program, Step

# Around the widths of vectors and tiles, so that most loops have a tail.
SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 24, 33, 48, 65]
LONG_SIZES = [100, 145, 230, 257, 300, 530]
FLOATS = [torch.float32] * 9 + [torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
MOST_ELEMENTS = 150_000


class Generator:
    """Each method in RULES gives the source of an expression in `x`, and whether it is inexact."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.program = Program()
        self.scopes = [self.program.scope(), self.program.scope()]
        self.inexact = set()
        self.names = []
        self.count = 0
        self.is_extreme = self.chance(0.4)

    def generate(self):
        dynamic = self.random.random() < 0.4
        while True:
            shape = [self.size() for _ in range(self.pick(0, 1, 2, 2, 3, 3, 4, 4, 4))]
            other = [self.size() if dynamic and n > 1 and self.chance(0.5) else n for n in shape]
            if max(math.prod(shape), math.prod(other)) <= MOST_ELEMENTS // 3:
                break
        self.names.append(self.leaf(shape, other, self.pick(*DTYPES), role="input"))
        wanted = self.random.randint(1, 9)
        for _ in range(100):
            if len(self.program.steps) < wanted:
                with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
                    self.grow()
        others = [name for name in self.names[:-1] if self.chance(0.15)]
        return self.program.pruned([*others, self.names[-1]])

    def grow(self):
        self.x = self.names[-1] if self.chance(0.75) else self.pick(*self.names)
        self.shapes = [list(scope[self.x].shape) for scope in self.scopes]
        self.dtype, self.rank = self.scopes[0][self.x].dtype, len(self.shapes[0])
        source, inexact = self.pick(*self.RULES)(self)
        name = self.fresh()
        step = Step(name, f"{name} = " + source.replace("@x", self.x).replace("@y", name), inexact)
        limit = 1e13 if self.is_extreme else 1e4
        for scope in self.scopes:
            exec(step.source, scope)
            value = scope[name]
            if not 0 < value.numel() <= MOST_ELEMENTS or not value.double().abs().max() < limit:
                raise ValueError("too large, empty or not finite")
        if value.is_floating_point() and (inexact or step.uses() & self.inexact):
            self.inexact.add(name)
        self.program.steps.append(step)
        self.names.append(name)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def size(self):
        return self.pick(*(LONG_SIZES if self.chance(0.1) else SIZES))

    def axis(self):
        return self.random.randrange(self.rank)

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def leaf(self, shape, other=None, dtype=None, role=None):
        shapes = tuple(shape), tuple(other or shape)
        if max(map(math.prod, shapes)) > 2 * MOST_ELEMENTS:
            raise ValueError("too large")
        role = role or ("weight" if shapes[0] == shapes[1] and self.chance(0.7) else "input")
        is_input = role == "input"
        is_styled = self.is_extreme and self.chance(0.8 if is_input else 0.2)
        layouts = [
            self.pick(*LAYOUTS) if is_input and self.chance(share) else "contiguous"
            for share in (0.15, 0.4)
        ]
        style = self.pick(*STYLES) if is_styled else "normal"
        leaf = Leaf(self.fresh(), shapes, dtype or self.dtype, role, style, tuple(layouts))
        self.program.leaves.append(leaf)
        for call, scope in enumerate(self.scopes):
            scope[leaf.name] = leaf.value(call)
        return leaf.name

    def leaf_like(self, shape_of, dtype=None):
        return self.leaf(*map(shape_of, self.shapes), dtype)

    def partner(self):
        """Something that may broadcast with x."""
        if self.chance(0.4):
            return self.pick(*self.names)
        ones, start = (
            [self.chance(0.3) for _ in range(self.rank)],
            self.random.randint(0, self.rank),
        )
        dtype = self.pick(*DTYPES) if self.chance(0.2) else None
        return self.leaf_like(
            lambda s: [1 if o else n for n, o in zip(s, ones, strict=True)][start:], dtype
        )

    def require_exact(self, *names):
        """A comparison would turn a rounding error into a large one."""
        if self.inexact & {self.x, *names}:
            raise ValueError("inexact")

    def require_floating(self):
        if not self.dtype.is_floating_point:
            raise ValueError("not floating")

    def unary(self):
        exact = ["-@x", "@x.abs()", "@x.relu()", "@x.clamp(-1, 2)", "@x * 3", "@x + 1"]
        smooth = ["@x.tanh()", "@x.sigmoid()", "@x.erf()", "F.gelu(@x)", "F.silu(@x)", "@x.sin()"]
        smooth += ["@x.clamp(max=3).exp()", "(@x.abs() + 1).log()", "(@x.abs() + 1).rsqrt()"]
        smooth += ["torch.special.ndtr(@x)"]
        return (self.pick(*exact), False) if self.chance(0.5) else (self.pick(*smooth), True)

    def binary(self):
        form = self.pick(
            "@x + {}", "{} - @x", "@x * {}", "torch.maximum(@x, {})", "@x / ({}.abs() + 1)"
        )
        return form.format(self.partner()), "/" in form

    def discrete(self):
        other = self.partner()
        self.require_exact(other)
        return self.pick(
            f"@x < {other}",
            f"torch.where(@x > 0, @x, {other})",
            "@x.floor()",
            "@x % 3",
            f"@x.argmax({self.axis()})",
            f"@x.sort(dim={self.axis()}, stable=True)[1]",
            "@x[@x > 0]",
            f"@x.abs().clamp(max=99).to({self.pick(*DTYPES)})",
        ), False

    def convert(self):
        return f"@x.to({self.pick(*FLOATS)})", self.x in self.inexact

    def view(self):
        axis, order = self.axis(), self.random.sample(range(self.rank), self.rank)
        return self.pick(
            f"@x.permute({order})",
            f"@x.transpose({axis}, -1)",
            f"@x.flatten({axis})",
            f"@x.flatten(0, {axis})",
            f"@x.unflatten({axis}, ({self.pick(2, 3, 4)}, -1))",
            f"@x.reshape(-1, {self.pick(2, 3, 4, 8)})",
            f"@x.unsqueeze({axis})",
            f"@x.select({axis}, {self.pick(0, 1, -1)})",
            f"@x[{':, ' * axis}{self.span()}]",
            f"@x.expand({self.pick(2, 3)}, *@x.shape)",
            f"@x.unfold({axis}, 3, 2)",
        ), False

    def span(self):
        return self.pick("1:", ":-1", "::2", "1::3", "-3:", ":5")

    def rearrange(self):
        axis, margins = self.axis(), [self.pick(0, 1, 2, -1) for _ in range(self.pick(2, 4))]
        return self.pick(
            f"@x.flip({axis})",
            f"@x.roll({self.pick(1, -2, 5)}, {axis})",
            "@x.tril()",
            f"F.pad(@x, {margins}, value=1)",
            f"@x.repeat_interleave(2, {axis})",
            f"torch.cat([@x, {self.pick(*self.names)}, -@x], {axis})",
            f"torch.stack([@x, @x.abs()], {axis})",
        ), False

    def gather(self):
        axis, positions = self.axis(), self.leaf([self.size()], dtype=torch.int64)
        return f"@x.index_select({axis}, {positions} % @x.shape[{axis}])", False

    def write(self):
        view = f"@y[{':, ' * self.axis()}{self.span()}]"
        action = self.pick("mul_(2)", "zero_()", "transpose(0, -1).add_(1)")
        return f"@x.clone(); {view}.{action}", False

    def write_to_view_or_copy(self):
        axis = self.axis()
        base = self.pick("@x + 1", "@x.clone()", f"@x.transpose(0, {axis}) * 2")
        # Not contiguous(): where it does nothing, the export takes its result for its operand.
        either = self.pick(
            "@y.reshape(-1)", f"@y.flatten({axis})", f"@y.flatten(0, {axis})", "@y.ravel()"
        )
        return f"{base}; {either}.add_(1)  # A view or a copy.", False

    def write_by_out(self):
        self.require_exact()
        call = self.pick("torch.cummax(@x, {}, {})", "torch.sort(@x, dim={}, stable=True, {})")
        outs = "out=(@y[1], torch.zeros_like(@x, dtype=torch.int64))"
        return f"@x.new_zeros(2, *@x.shape); {call.format(self.axis(), outs)}", False

    def update_state(self):
        if self.shapes[0] != self.shapes[1] or self.x in self.inexact:
            raise ValueError("a state has one shape, and is kept exact")
        state = self.leaf(self.shapes[0], role="state")
        update = self.pick("add_(@x)", "neg_().add_(@x)", f"narrow({self.axis()}, 0, 1).mul_(2)")
        return self.pick(
            f"{state} + @x; {state}.{update}", f"@x; {state}.{update}; @y = {state} * @x"
        ), False

    def scatter(self):
        """Many terms into few places, often in a half type."""
        self.require_floating()
        x = self.pick("@x", "@x.half()", "@x.bfloat16()") + self.pick("", ".abs()")
        places = self.leaf_like(lambda s: s[:1], torch.int64) + f" % {self.pick(1, 2, 3)}"
        start = f"{x}.new_zeros(3, *@x.shape[1:])"
        index = f"({places}).view(-1{', 1' * (self.rank - 1)}).expand(@x.shape)"
        return self.pick(
            f"{start}.index_add(0, {places}, {x})",
            f"{start}.scatter_add(0, {index}, {x})",
            f"{start}.scatter_reduce(0, {index}, {x}, {self.pick('sum', 'mean', 'amax')!r})",
            f"{start}.index_put(({places},), {x}, accumulate=True)",
        ), True

    def control(self):
        """A branch or a loop, which a number from an input steers."""
        number = self.leaf([], dtype=torch.int64, role="input")
        first, second = (self.pick("-a", "a + a", "a.flip(-1)", "a.roll(1, 0) - a") for _ in "12")
        dense = "torch.contiguous_format"
        x, first, second = (f"({e}).clone(memory_format={dense})" for e in ("@x", first, second))
        return self.pick(
            f"cond({number} > 0, lambda a: {first}, lambda a: {second}, ({x},))",
            f"while_loop(lambda i, a: i > 0, lambda i, a: (i - 3, {first}), ({number}, {x}))[1]",
        ), False

    def reduce(self):
        axes = self.random.sample(range(self.rank), self.random.randint(1, self.rank))
        name = self.pick("sum", "mean", "amax", "amin", "var", "logsumexp")
        return f"@x.{name}({axes}, keepdim={self.chance(0.5)})", name not in ("amax", "amin")

    def normalise(self):
        self.require_floating()
        scale = self.leaf_like(lambda s: s[-1:])
        return self.pick(
            f"@x.softmax({self.axis()})",
            f"@x.log_softmax({self.axis()})",
            f"@x.cumsum({self.axis()})",
            f"F.layer_norm(@x, @x.shape[-1:], {scale}, {scale}, 0.1)",
            f"F.layer_norm(@x, @x.shape[-1:], eps={self.pick(1e-5, 1e-12)})",
            f"F.group_norm(@x, {self.pick(1, 2, 4)}, eps=0.1)",
        ), True

    def multiply(self):
        columns, batch = self.size(), self.pick(0, self.rank - 2)
        if self.chance(0.5):
            weight = self.leaf_like(lambda s: [columns, s[-1]])
            return (
                f"F.linear(@x, {weight}, {self.leaf([columns]) if self.chance(0.5) else None})",
                True,
            )
        if self.chance(0.2):
            return "@x @ @x.mT", True
        return f"@x @ {self.leaf_like(lambda s: [*s[: max(batch, 0)], s[-1], columns])}", True

    def convolve(self):
        self.require_floating()
        channels, axes = self.shapes[0][1], self.rank - 2
        if axes not in (1, 2):
            raise ValueError("not an image")
        groups = self.pick(1, 1, 1, 2, channels)
        filters = groups * (self.pick(1, 2) if groups == channels else self.pick(*SIZES))
        window = self.pick([3] * axes, [self.pick(1, 2, 3, 5) for _ in range(axes)])
        weight = self.leaf([filters, channels // groups, *window])
        options = self.pick(1, 1, 2), self.pick(0, 1, 1, 2), self.pick(1, 1, 1, 2), groups
        source = f"F.conv{axes}d(@x, {weight}, {self.leaf([filters])}, *{options})"
        if self.chance(0.3):
            mean, scale = self.leaf([filters]), self.leaf([filters])
            source = f"F.batch_norm({source}, {mean}, {scale}.abs() + 1, {scale}, {mean})"
        return source, True

    def convolve_image(self):
        """The kinds that have schedules of their own, which few other values would fit."""
        channels, filters = self.pick(24, 33, 48), self.pick(17, 32, 65)
        shapes = [[2, channels, self.pick(4, 6, 13, 24), self.pick(5, 6, 17)] for _ in range(2)]
        image = self.leaf(shapes[0], self.pick(*shapes), torch.float32, role="input")
        groups = self.pick(1, channels)
        shape = [filters, channels, 3, 3] if groups == 1 else [channels, 1, 3, self.pick(3, 5)]
        weight = self.leaf(shape, dtype=torch.float32, role="weight")
        options = f"padding={self.pick(0, 1, 2)}, groups={groups}"
        return f"F.conv2d({image} + @x.float().mean(), {weight}, {options})", True

    def pool(self):
        self.require_floating()
        window = (
            f"{self.pick(2, 3)}, {self.pick(1, 2)}, {self.pick(0, 1)}, ceil_mode={self.chance(0.3)}"
        )
        return self.pick(
            f"F.max_pool2d(@x, {window})",
            f"F.avg_pool2d(@x, {window})",
            f"F.adaptive_avg_pool2d(@x, {self.pick(1, 2, 3)})",
            f"F.interpolate(@x, scale_factor=2, mode={self.pick('nearest', 'bilinear')!r})",
            f"F.interpolate(@x, scale_factor={self.pick(0.7, 1.1, 1.5, 2.1)})",
        ), True

    def attend(self):
        self.require_floating()
        keys, width = self.size(), self.size()
        key = self.leaf_like(lambda s: [*s[:-2], keys, s[-1]])
        value = self.leaf_like(lambda s: [*s[:-2], keys, width])
        mask = self.leaf_like(lambda s: [s[-2], keys], self.pick(torch.bool, self.dtype))
        operands = self.pick(f"{key}, {value}", f"{key}, {value}, {mask}", "@x, @x, is_causal=True")
        return f"F.scaled_dot_product_attention(@x, {operands})", True

    RULES = (
        *(unary, binary, view, view, multiply, convolve) * 2,
        *(discrete, convert, rearrange, gather, write, reduce, reduce, normalise, pool, attend),
        *(convolve_image, write_to_view_or_copy, write_by_out, update_state, scatter),
        lambda self: self.control() if self.chance(0.3) else self.unary(),  # Slow to export.
    )
