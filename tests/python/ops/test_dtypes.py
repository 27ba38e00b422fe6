"""Complex tensors, wide unsigned integers, float8, and views of memory as another dtype."""

import flambeau
import numpy as np
import pytest
import safetensors.torch
import torch
from support import GPU_TARGET, TARGET, assert_same, check, compiled, export
from torch import nn, randn

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
TARGETS = [TARGET, GPU_TARGET]


def noise(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(16, 4), torch.randn(16, 4)))

    def forward(self, q):
        pairs = torch.view_as_complex(q.unflatten(-1, (4, 2)))
        return torch.view_as_real(pairs * self.turns[: q.shape[1]]).flatten(-2)


@pytest.mark.parametrize("target", TARGETS)
def test_a_complex_weight_rotates_pairs(target):
    check(Rotary(), torch.randn(2, 5, 8), target=target)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_inputs_may_have_any_strides_or_be_lazy(dtype):
    z = noise(6, 4, dtype=dtype)
    calls = [z, z.conj(), noise(4, 9, dtype=dtype).t(), z[::2], z[:1].expand(3, 4), z[:0]]
    check(lambda z: (z * 2j + 1, z.abs(), z.flip(1)), *calls, dynamic=True)
    check(lambda z: z + 1, z.t(), noise(4, 6, dtype=dtype))


def test_numpy_gives_and_takes_complex_arrays():
    z = noise(3, 2)
    result = compiled(torch.conj_physical, z)(z.numpy())
    assert result.dtype == np.complex64
    assert (result == z.numpy().conj()).all()


def test_a_lazy_view_cannot_be_written():
    model = compiled(lambda z: z.mul_(2), noise(3))
    with pytest.raises(flambeau.InputError, match="conjugated or negated view"):
        model(noise(3).conj())


def test_complex_state_branches_and_loops():
    class Oscillator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("phase", noise(3))

        def forward(self, z):
            self.phase.mul_(z)
            turned = torch.cond(z.real.sum() > 0, lambda z: z * 1j, lambda z: z - 1, (self.phase,))
            return torch.while_loop(
                lambda z: z.abs().max() < 100, lambda z: (z * 3 + 1j,), (turned,)
            )

    z = noise(3)
    check(Oscillator(), z, -z, z)


@pytest.mark.parametrize("name", ["sqrt", "log", "asin", "acos", "atan", "asinh", "acosh", "atanh"])
def test_the_sign_of_a_zero_picks_the_side_of_a_branch_cut(name):
    parts = torch.tensor([-3.0, -0.5, -0.0, 0.0, 0.5, 3.0])
    check(getattr(torch, name), torch.complex(*torch.meshgrid(parts, parts, indexing="ij")))


def test_huge_and_tiny_complex_numbers_do_not_overflow():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 1e30 + 1e-30j, 0, 200 + 0j])
    check(lambda z: (z.abs(), z / z.flip(0), z.sqrt(), z.sgn(), z.log(), z**2.5 == 0), z)
    check(lambda z: (z.tanh(), z.exp()), torch.tensor([200 + 0j, -200 + 1j]))


def write_through_parts(z):
    z.real.mul_(2)
    z.imag[1:] = 5
    torch.view_as_real(z)[0].add_(1)
    z.conj().add_(1j)
    z.conj().resolve_conj().zero_()
    z.mH[0].mul_(1j)
    return z.conj_physical_() + 0


def write_as_complex(x):
    z = torch.view_as_complex(x)
    x[0] = 7
    z.mul_(1j)
    return z + 0, x.sum()


def write_as_integers(x):
    bits, bytes_ = x.view(torch.int32), x[1:].view(torch.uint8)
    bits[0] &= 0x7FFF0000
    x[2].neg_()
    bytes_[:, ::4] = 0
    return bits + 0, bytes_ + 0, x.view(torch.complex64).mul_(2).view(torch.int64) + 0


def test_a_write_reaches_every_view_of_the_memory():
    check(write_through_parts, noise(3, 2))
    check(write_as_complex, torch.randn(4, 2))
    check(write_as_integers, torch.randn(3, 4), torch.randn(5, 4), dynamic=True)


def test_a_written_weight_of_two_dtypes_is_refused():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("reals", torch.ones(4))
            self.register_buffer("bits", self.reals.view(torch.int32))

        def forward(self, x):
            self.reals.add_(x)
            return self.bits + 1

    with pytest.raises(flambeau.UnsupportedError, match="as another dtype"):
        flambeau.compile(Twice(), (torch.ones(4),))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_integers_keep_their_upper_half(dtype, target):
    x = torch.tensor([0, 1, -1, 40000, 3 << 30, -(1 << 63), -12345]).to(dtype)

    def uses(x, reals):
        moved = torch.cat([x.flip(0), x[x.long() % 3]])
        return x.float(), x.double(), x.long(), x == x[2], moved, x.sort()[0], reals.to(dtype)

    reals = torch.tensor([0.5, 7.9, torch.iinfo(dtype).max * 0.75], dtype=torch.float64)
    check(uses, (x, reals), target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_converts_as_pytorch_does(dtype, target):
    every = torch.arange(256).to(torch.uint8).view(dtype)
    halves = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).float()
    reals = torch.cat([halves, halves * (1 + 2**-20), torch.tensor([1e30, -1e30, 1e-30])])
    model = compiled(lambda a, b: (a.float(), b.to(dtype)), every, reals, target=target)
    decoded, encoded = model(every, reals)
    for ours, theirs in (decoded, every.float()), (encoded.float(), reals.to(dtype).float()):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours.nan_to_num().signbit(), theirs.nan_to_num().signbit())


def test_a_float8_weight():
    class Stored(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(20, 8).to(torch.float8_e4m3fn))

        def forward(self, x, rows):
            return x @ (self.weight.float() * 0.5).t(), self.weight[rows].half()

    check(Stored(), (torch.randn(3, 8), torch.tensor([4, 19])))


def test_the_command_line_reads_and_writes_them(cli):
    z, ids = noise(2, 3), torch.tensor([1, 60000]).to(torch.uint16)
    program = export(lambda z, ids: (z * ids[:, None].float(), ids.flip(0)), z, ids)
    torch.export.save(program, "m.pt2")
    np.save("z.npy", z.numpy().astype(">c8"))
    np.save("ids.npy", ids.numpy())
    cli("compile m.pt2 -o m.flam")
    cli("run m.flam --input args_0=z.npy --input args_1=ids.npy -o out.safetensors")
    results = safetensors.torch.load_file("out.safetensors")
    assert_same([results["output_0"], results["output_1"]], program.module()(z, ids))
    assert "complex64 [2, 3]" in cli("inspect m.flam")
    assert "agrees" in cli("verify m.pt2")
    for stage in "imported", "graph":
        cli(f"compile m.pt2 --emit {stage} -o m.ir")
        assert_same(flambeau.compile("m.ir")(z, ids), program.module()(z, ids))


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_another_default_dtype(default):
    def function(n):
        made = torch.ones(4) / 3, torch.linspace(0, 1, 4), torch.eye(2)
        return *made, n / 7, n.sqrt(), n * 0.1, torch.where(n > 1, 0.1, 0.3), n.where(n > 1, 0.1)

    torch.set_default_dtype(default)
    try:
        check(function, torch.tensor([1, 2, 30, 77]))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_scaled_product_of_float8_matrices():
    def product(a, b, scale, bias):
        return torch._scaled_mm(a, b.t(), scale, scale * 3, bias, out_dtype=torch.float32)

    a, b = (torch.randn(16, 32).to(torch.float8_e4m3fn) for _ in range(2))
    check(product, (a, b, torch.tensor(0.5), torch.randn(16)))


def test_bits_are_viewed_as_wider_and_narrower_dtypes():
    check(lambda x: [x.view(t) for t in (torch.int32, torch.int8, torch.int64)], torch.randn(3, 4))


def test_autocast_switched_off_inside_itself():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            rough = x @ x
            with torch.autocast("cpu", enabled=False):
                fine = x @ x.t()
            return rough, fine, rough @ fine

    check(function, randn(5, 5))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.special.airy_ai, "special_airy_ai"),
        (lambda x: torch.linalg.eigvals(x).real, "linalg_eigvals"),
        (lambda x: x.chalf().cfloat(), "complex32"),
        (lambda x: x.to(torch.float8_e8m0fnu).float(), "float8_e8m0fnu"),
        (lambda x: x.cfloat().logcumsumexp(0), "complex64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(function, cause):
    with pytest.raises(flambeau.UnsupportedError, match=cause):
        compiled(function, randn(4, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_give_a_row_the_same_bits_among_few_rows_or_many(dtype):
    layer, x = torch.nn.Linear(301, 70).to(dtype), torch.randn(150, 301).to(dtype)
    many, few = check(layer, x), check(layer, x[:9])
    assert torch.equal(few(x[:9]), many(x)[:9])
