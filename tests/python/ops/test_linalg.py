"""Factorisations. Where the factors are not unique, these test what must hold of them."""

import flambeau
import pytest
import torch
from support import GPU_TARGET, TARGET, assert_same, check, compiled, export
from torch import linalg, randn

DTYPES = [torch.float32, torch.float64, torch.complex64]


def awkward(rows, columns, dtype):
    """Noise, zeros, a constant, a rank of two, an identity, and huge and tiny scales."""
    noise = randn(rows, columns, dtype=dtype)
    low_rank = randn(rows, 2, dtype=dtype) @ randn(2, columns, dtype=dtype)
    extreme = torch.finfo(dtype).max ** 0.8
    ordinary = [noise, noise * 0, torch.ones_like(noise), low_rank, torch.eye(rows, columns)]
    return torch.stack([*ordinary, noise * extreme, noise / extreme])


def assert_near(actual, expected):
    """Each matrix is held to its own scale."""
    if expected.numel():
        scale = expected.abs().amax((-2, -1), keepdim=True)
        assert ((actual - expected).abs() <= 200 * torch.finfo(actual.dtype).eps * scale).all()
    assert actual.shape == expected.shape


def assert_orthonormal(columns):
    gram = columns.mH @ columns
    assert_near(gram, torch.eye(gram.shape[-1], dtype=gram.dtype).expand_as(gram))


SHAPES = [(5, 3), (3, 5), (20, 20), (1, 1), (0, 3), (3, 0), (40, 17)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("full", [True, False])
def test_svd(dtype, full):
    model = compiled(lambda a: linalg.svd(a, full), awkward(5, 3, dtype), dynamic=True)
    for a in (awkward(*shape, dtype) for shape in SHAPES if min(shape) > 1):
        check_svd(a, *model(a), full)


def banded(n):
    """Zeros on the diagonal, steep grades both ways, and values that nearly repeat."""
    ones, grades = (
        torch.ones(n, dtype=torch.float64),
        torch.logspace(0, -200, n, dtype=torch.float64),
    )
    diagonals = [ones * 0, ones, ones.cumsum(0) % 3, (ones.cumsum(0) - n // 2).abs()]
    pairs = [(d, ones) for d in diagonals] + [(g, g) for g in (grades, grades.flip(0))]
    return torch.stack([d.diag() + e[1:].diag(1) for d, e in [*pairs, (ones, ones * 1e-14)]])


@pytest.mark.parametrize("threads", [1, 16])
def test_large_matrices_that_converge_slowly(threads):
    def function(a):
        return linalg.svd(a), linalg.eigh(a + a.mT)

    a = torch.cat([banded(131), awkward(131, 131, torch.float64)[[0, 3]]])
    model = flambeau.compile(export(function, a[0]), target=TARGET, threads=threads)
    for matrix in a:
        factors, (values, vectors) = model(matrix)
        check_svd(matrix[None], *(x[None] for x in factors), full=True)
        assert_orthonormal(vectors)
        assert_near(values[None], linalg.eigvalsh(matrix + matrix.mT)[None])
        assert_near(vectors * values @ vectors.mT, matrix + matrix.mT)


@pytest.mark.parametrize("shape", SHAPES)
def test_svd_of_each_shape(shape):
    a = awkward(*shape, torch.float32)
    check_svd(a, *compiled(linalg.svd, a)(a), full=True)


def check_svd(a, u, s, vh, full):
    expected = linalg.svd(a, full)
    assert (u.shape, vh.shape) == (expected.U.shape, expected.Vh.shape)
    assert_near(s[:, None], expected.S[:, None])
    assert_orthonormal(u)
    assert_orthonormal(vh.mH)
    k = s.shape[-1]
    assert_near(u[..., :k] * s[:, None] @ vh[:, :k], a)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("side", "LU")
def test_eigh_reads_one_triangle(dtype, side):
    model = compiled(lambda a: linalg.eigh(a, side), awkward(4, 4, dtype), dynamic=True)
    for a in awkward(4, 4, dtype), awkward(33, 33, dtype):
        values, vectors = model(a)
        expected = linalg.eigh(a, side)
        assert_near(values[:, None], expected.eigenvalues[:, None])
        assert_orthonormal(vectors)
        whole = expected.eigenvectors * expected.eigenvalues[:, None] @ expected.eigenvectors.mH
        assert_near(vectors * values[:, None] @ vectors.mH, whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_small_values_beside_a_huge_one_keep_their_digits(dtype):
    features = randn(50, 4, dtype=dtype) * torch.tensor([1e9, 1, 1, 1])
    apart = torch.block_diag(torch.tensor(1e17), torch.tensor([[2.0, 1], [1, 2]])).to(dtype)
    check(lambda a, b: (linalg.eigvalsh(a), linalg.eigvalsh(b)), (features.T.cov(), apart))
    steep = features[:5] * torch.tensor([1e9, 1, 1, 1])
    check(lambda a, b: (linalg.svdvals(a), linalg.svdvals(b)), (steep, apart))
    check(linalg.cond, torch.tensor([[2, 1], [0, 2e-17]], dtype=dtype))


def test_eigenvalues_of_opposite_signs_are_told_apart():
    a = torch.tensor([[0.0, 1], [1, 0]])
    values, vectors = compiled(linalg.eigh, a)(a)
    assert_same((values, a @ vectors), (torch.tensor([-1.0, 1]), vectors * values))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "mode"), [((9, 4), "complete"), ((4, 9), "reduced")])
def test_qr(dtype, shape, mode):
    a = awkward(*shape, dtype)
    q, r = compiled(lambda a: linalg.qr(a, mode), a)(a)
    assert_orthonormal(q)
    assert_near(q @ r, a)
    assert torch.equal(r, r.triu())
    assert_near(r[:1], linalg.qr(a[:1], mode).R)


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
def test_every_kernel_on_each_target(target):
    def function(a):
        positive = a @ a.mT + torch.eye(9)
        found = linalg.inv(positive), linalg.cholesky(positive), linalg.qr(a), linalg.svdvals(a)
        return found, linalg.slogdet(a)

    check(function, randn(3, 9, 9), target=target)


def test_solving_needs_pivots_at_any_size():
    def call(n, columns):
        return torch.eye(n).roll(1, 0) * 9 + randn(2, n, n) / n, randn(2, n, columns)

    check(linalg.solve, call(3, 2), call(70, 130), call(2, 5), dynamic=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, "singular"),
        (lambda a: linalg.solve(a, a[0]), "singular"),
        (lambda a: linalg.inv_ex(a, check_errors=True), "singular"),
        (linalg.cholesky, "not positive definite"),
    ],
)
def test_a_singular_matrix_is_an_input_error(function, message):
    good, bad = torch.eye(2).repeat(3, 1, 1), torch.eye(2).repeat(3, 1, 1)
    bad[2] = torch.tensor([[1.0, 2], [2, 4]])
    model = compiled(function, good)
    with pytest.raises(flambeau.InputError, match=message):
        model(bad)
    assert_same(model(good), function(good))


def test_a_singular_matrix_has_an_answer_where_pytorch_gives_one():
    def function(a):
        infos = linalg.inv_ex(a).info, linalg.cholesky_ex(a).info
        return infos, linalg.det(a), linalg.slogdet(a), linalg.pinv(a), linalg.matrix_rank(a)

    check(function, torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 1], [1, 0]]]))


def test_what_they_decompose_into():
    def function(a):
        return linalg.solve_ex(a, a[0]), linalg.slogdet(a), linalg.svdvals(a), linalg.eigvalsh(a)

    a = randn(4, 4)
    assert_same(flambeau.compile(export(function, a).run_decompositions())(a), function(a))


def test_a_nan_has_no_singular_values():
    with pytest.raises(flambeau.InputError, match="infinity or a NaN"):
        compiled(linalg.svdvals, randn(2, 2))(torch.full((2, 2), torch.nan))


def test_the_exponential_of_large_and_small_matrices():
    a = randn(4, 4, dtype=torch.float64)
    check(linalg.matrix_exp, torch.stack([a * 0, a / 100, a * 3, (a - a.t()) * 500]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_product_of_reflections(dtype):
    reflections, factors = torch.geqrf(randn(2, 6, 4, dtype=dtype))
    check(linalg.householder_product, (reflections.clone(), factors[:, :3].clone()))


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv])
def test_a_factorisation_whose_result_is_unused_still_checks_its_matrix(function):
    model = check(lambda a: (function(a), a + 1)[1], torch.eye(3))
    with pytest.raises(flambeau.InputError, match="the matrix is"):
        model(torch.zeros(3, 3))
