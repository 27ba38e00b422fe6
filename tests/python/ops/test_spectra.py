"""Fourier transforms by each of their methods, and the short-time transform."""

import flambeau
import pytest
import torch
from support import GPU_TARGET, TARGET, check, compiled, export, relative_error
from torch import fft, randn


def error_of(model, function, x):
    exact = function(x.to(torch.complex128 if x.is_complex() else torch.float64))
    return relative_error(torch.view_as_real(model(x)), torch.view_as_real(exact))


# Each radix, a long product of them, small and large primes, and one with a large factor.
@pytest.mark.parametrize("n", [1, 2, 400, 1001, 1024, 4096, 48000, 17, 1009, 2 * 4099])
def test_a_fixed_length_is_accurate(n):
    x = randn(3, n, dtype=torch.complex64)
    assert error_of(compiled(fft.fft, x), fft.fft, x) < 5e-7


@pytest.mark.parametrize("example", [12, 3000])
def test_one_build_serves_every_length(example):
    model = compiled(fft.rfft, randn(2, example), dynamic=True)
    for shape in (2, 2), (1, 7), (19, 64), (2, 1021), (3, 20000):
        assert error_of(model, fft.rfft, randn(shape)) < 1e-6


@pytest.mark.parametrize("transform", [fft.ihfft2, fft.ihfftn])
@pytest.mark.parametrize("dim", [(0,), (0, 1)])
def test_an_inverse_hermitian_transform_writes_to_out(transform, dim):
    x = randn(5, 6)
    expected = transform(x, dim=dim)
    out = torch.zeros_like(expected)
    compiled(lambda x, out: transform(x, dim=dim, out=out), x, out)(x, out)
    torch.testing.assert_close(out, expected)


def test_a_million_points_take_n_log_n():
    x = randn(1_000_003)
    assert error_of(compiled(fft.rfft, x), fft.rfft, x) < 1e-6


def test_float64_keeps_its_digits():
    for n in 360, 2048, 61:
        x = randn(2, n, dtype=torch.float64)
        assert error_of(compiled(fft.fft, x), fft.fft, x) < 2e-15


def test_constants_impulses_and_zeros_are_exact():
    x = torch.stack([torch.full((64,), 3.0), torch.eye(64)[0], torch.zeros(64)])
    assert torch.equal(compiled(fft.rfft, x)(x), fft.rfft(x))


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
def test_filtering_an_image(target):
    def blur(x):
        spectrum = fft.rfft2(x, norm="ortho")
        return fft.irfft2(spectrum * fft.rfftfreq(x.shape[-1]), s=x.shape[2:], norm="ortho")

    check(blur, randn(2, 3, 17, 20), target=target)


def test_what_the_transforms_decompose_into():
    def function(x):
        return fft.irfftn(fft.rfft2(x), norm="forward"), fft.ifft(x), fft.fft(x * 1j, norm="ortho")

    x = randn(6, 10)
    program = export(function, x).run_decompositions()
    assert "_fft_c2r" in str(program.graph)
    torch.testing.assert_close(flambeau.compile(program)(x), function(x))


@pytest.mark.parametrize("window", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows(window):
    make = getattr(torch, f"{window}_window")
    check(lambda x: [x * make(n, periodic) for n in (1, 9) for periodic in (True, False)], randn(1))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("normalized", [True, False])
def test_a_signal_of_any_length_to_its_spectrogram_and_back(center, normalized):
    options = {"win_length": 24 if center else 30, "center": center, "normalized": normalized}

    def function(x):
        window = torch.hamming_window(options["win_length"])
        spectrum = torch.stft(x, 30, 7, window=window, return_complex=True, **options)
        return spectrum, torch.istft(spectrum, 30, 7, window=window, **options)

    check(function, randn(2, 100))
    check(lambda x: function(x)[0], randn(2, 100), randn(3, 777), dynamic=True)


def test_windows_that_leave_a_gap_are_an_input_error():
    spectrum = randn(9, 5, dtype=torch.complex64)
    model = check(lambda z, w: torch.istft(z, 16, 8, window=w), (spectrum, torch.ones(16)))
    with pytest.raises(flambeau.InputError, match="uncovered"):
        model(spectrum, torch.zeros(16))


@pytest.mark.parametrize("length", [510, 16000, 34])
def test_the_real_bins_of_a_real_signal_have_a_phase_of_zero_or_pi(length):
    check(lambda x: fft.rfft(x).angle()[:, :: length // 2], randn(12, length))


def test_the_real_bins_of_an_image_have_no_imaginary_part():
    x = randn(6, 34, 38)
    assert not compiled(lambda x: fft.rfft2(x).imag, x)(x)[:, ::17, ::19].any()
