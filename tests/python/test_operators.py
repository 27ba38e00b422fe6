"""PyTorch's own operator tests: a seeded sample of each operator, in one of the dtypes."""

import random

import pytest
import torch
from support import check
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

# No converter, no single right answer, or no export. docs/pytorch.md lists the reasons.
LEFT_OUT_PREFIXES = (
    *("linalg.", "fft.", "special.", "sparse.", "signal.", "jiterator", "rand", "torch.", "empty"),
    *("new_empty", "cholesky", "lu", "svd", "view_as_", "resize", "nn.functional.fractional"),
)
LEFT_OUT_PARTS = ("dropout", "backward", "complex", "cudnn", "chunked", "partial_views", ".nuc")
LEFT_OUT = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("uniform", "geqrf", "logdet", "matrix_exp", "ormqr", "pca_lowrank", "pinverse", "qr"),
    *("triangular_solve", "stft", "istft", "to_sparse", "cdouble", "cfloat", "chalf", "imag"),
    *("polar", "hash_tensor", "allclose", "equal", "cov", "corrcoef", "unique_consecutive"),
    *("narrow", "masked_select", "nn.functional.one_hot"),  # In test_sizes.py.
    *("nn.functional.rrelu", "nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss"),
}
BREAKS_TIES_FREELY = {"topk", "kthvalue", "median", "nanmedian", "mode"}
OPERATORS = [
    op
    for op in op_db
    if op.name not in LEFT_OUT
    and not op.name.startswith(LEFT_OUT_PREFIXES)
    and not any(part in op.full_name for part in LEFT_OUT_PARTS)
]


def has_one_answer(op, sample):
    if op.name in BREAKS_TIES_FREELY:
        is_sorted = sample.args[3:] != (False,)
        return is_sorted and sample.input.unique().numel() == sample.input.numel()
    return not sample.kwargs.get("dropout_p")


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.full_name)
def test_agrees_with_pytorch(op):
    chooser = random.Random(op.full_name)
    usual = [torch.float32, torch.float32, torch.float64, torch.int64, torch.bool]
    dtype = chooser.choice([d for d in usual if d in op.supported_dtypes("cpu")] or [torch.uint8])
    samples = [s for s in op.sample_inputs("cpu", dtype) if has_one_answer(op, s)]
    sample = chooser.choice(samples)
    leaves, tree = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )

    def call(*tensors):
        given = iter(tensors)
        first, args, kwargs = tree.unflatten(
            [next(given) if torch.is_tensor(x) else x for x in leaves]
        )
        return op.op(first, *args, **kwargs)

    check(call, tuple(x.detach() for x in leaves if torch.is_tensor(x)))
