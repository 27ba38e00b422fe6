"""PyTorch's own operator tests, through the converters alone: nothing is decomposed.

Each operator has several draws of a form, a dtype and a sample. FLAMBEAU_TEST_SEED picks other
draws, and FLAMBEAU_TEST_DRAWS says how many. Without it there are two: a float's, and one
of the others.
"""

import copy
import os
import random

import flambeau
import pytest
import torch
from flambeau import _rewrite
from support import TARGET, assert_same, export
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core as opinfo
from torch.utils import _pytree as pytree

SEED = os.environ.get("FLAMBEAU_TEST_SEED", "0")
DRAWS = int(os.environ.get("FLAMBEAU_TEST_DRAWS", "0"))

# No converter, no single right answer, or no export. docs/pytorch.md lists the reasons.
LEFT_OUT_PREFIXES = (
    *("sparse.", "signal.", "jiterator", "rand", "torch.", "empty"),
    *("linalg.eig", "linalg.l", "linalg.svd", "linalg.tensor", "linalg.cond", "linalg.householder"),
    *(
        "linalg.polar",
        "linalg.matrix_sqrth",
        "new_empty",
        "lu",
        "svd",
        "resize",
        "nn.functional.fractional",
    ),
)
LEFT_OUT_PARTS = ("dropout", "backward", "silu.complex", "cudnn", "partial_views")
LEFT_OUT_PARTS += ("polynomial", "airy", ".bessel_", "bessel_k")
LEFT_OUT = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("uniform", "geqrf", "ormqr", "pca_lowrank"),
    *("to_sparse", "chalf"),
    *("hash_tensor", "allclose", "equal", "cov", "corrcoef", "unique_consecutive"),
    *("narrow", "masked_select", "nn.functional.one_hot"),  # In test_sizes.py.
    *("nn.functional.rrelu", "nn.functional.ctc_loss", "nn.functional.gaussian_nll_loss"),
}
KEPT = {"linalg.eigvalsh", "linalg.svdvals"}  # Despite their prefixes.
DTYPES = [  # The first draw takes from the first, and so on.
    [torch.float32, torch.float32, torch.float64],
    [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool],
    [torch.float16, torch.bfloat16],
    [torch.complex64, torch.complex64, torch.complex128],
]
HALVES = DTYPES[2]
NOT_COMPLEX = ("gradient", "logcumsumexp", "rms_norm", "triplet_margin", "item", "chalf")
RESHAPES_IN_PLACE = {"squeeze", "unsqueeze", "t", "transpose", "as_strided"}
BREAKS_TIES_FREELY = {"sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"}
OPERATORS = [
    op
    for op in op_db
    if op.name not in LEFT_OUT
    and (not op.name.startswith(LEFT_OUT_PREFIXES) or op.name in KEPT)
    and not any(part in op.full_name for part in LEFT_OUT_PARTS)
]


def has_one_answer(op, sample):
    if op.name in BREAKS_TIES_FREELY and not sample.kwargs.get("stable"):
        is_sorted = sample.args[3:] != (False,)
        return is_sorted and sample.input.unique().numel() == sample.input.numel()
    if op.name.endswith("multi_head_attention_forward"):
        return not (sample.kwargs.get("training") and sample.args[9])
    if op.name.endswith("polygamma") and sample.args == (1,):  # At a pole, rounding decides.
        return not (sample.input == sample.input.double().round().clamp(max=0)).any()
    return not sample.kwargs.get("dropout_p")


def dtypes_of(op):
    refused = {*DTYPES[3]} if any(x in op.name for x in NOT_COMPLEX) else set()
    if op.full_name.endswith("inter-area"):
        refused.add(torch.uint8)
    if op.name in ("view_as_complex", "complex", "polar") or op.name.startswith("fft."):
        refused |= {*HALVES}  # They would give complex32.
    return op.supported_dtypes("cpu") - refused


def wider_dtypes(op):
    """Those in which Flambeau computes. It then rounds once, where eager may round at each step."""
    wider = dict.fromkeys(HALVES, torch.float32)
    if op.name == "matrix_exp":
        wider |= {torch.float32: torch.float64, torch.complex64: torch.complex128}
    return wider


def function_of(form, sample):
    """The operator as a function of the sample's tensors, and those."""
    leaves, tree = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )

    def call(*tensors):
        given = iter(tensors)
        first, args, kwargs = tree.unflatten(
            [next(given) if torch.is_tensor(x) else x for x in leaves]
        )
        return form(first, *args, **kwargs)

    return call, tuple(x.detach().clone() for x in leaves if torch.is_tensor(x))


def with_out(op, sample):
    """It gives nothing, so only the writes to its last inputs keep it alive."""
    call, inputs = function_of(op.op, sample)
    results = call(*copy.deepcopy(inputs))
    outs = tuple(map(torch.zeros_like, pytree.tree_leaves(results)))

    def write(*tensors):
        given = tensors[len(inputs) :]
        out = given[0] if torch.is_tensor(results) else given
        function_of(lambda *args, **kwargs: op.op(*args, **kwargs, out=out), sample)[0](*tensors)

    return write, inputs + outs


def draws(op, chooser, number):
    """One draw, and then plainer ones for where PyTorch itself fails at it."""
    supported = dtypes_of(op)
    liked = [dtype for dtype in DTYPES[number % len(DTYPES)] if dtype in supported]
    dtype = chooser.choice(liked or [d for kind in DTYPES for d in kind if d in supported])
    sample = chooser.choice([s for s in op.sample_inputs("cpu", dtype) if has_one_answer(op, s)])
    forms = {"plain": lambda: function_of(op.op, sample)}
    if op.aliases:
        alias = chooser.choice(op.aliases)
        forms[alias.name] = lambda: function_of(alias.op, sample)
    if op.inplace_variant and not sample.broadcasts_input and op.name not in RESHAPES_IN_PLACE:
        forms["in place"] = lambda: function_of(op.inplace_variant, sample)
    # Over one axis, PyTorch's ihfft2 and ihfftn leave `out` unwritten.
    if op.supports_out and op.name not in ("fft.ihfft2", "fft.ihfftn"):
        forms["out"] = lambda: with_out(op, sample)
    form, dynamic = chooser.choice(list(forms)), chooser.random() < 0.3
    for name, is_dynamic in dict.fromkeys([(form, dynamic), (form, False), ("plain", False)]):
        yield f"{name}, {dtype}, dynamic={is_dynamic}: {sample.summary()}", forms[name], is_dynamic


def numbers_of_draws(op):
    has_complex = torch.complex64 in dtypes_of(op)
    numbers = [n for n in range(DRAWS or len(DTYPES)) if n % len(DTYPES) != 3 or has_complex]
    return numbers if DRAWS else [0, random.Random(f"{op.full_name} {SEED}").choice(numbers[1:])]


CASES = [
    pytest.param(
        op, number, id=f"{op.full_name}-{number}", marks=[pytest.mark.sweep] * bool(number)
    )
    for op in OPERATORS
    for number in numbers_of_draws(op)
]


@pytest.mark.parametrize(("op", "number"), CASES)
def test_agrees_with_pytorch(op, number, monkeypatch):
    monkeypatch.setattr(_rewrite, "decompose", lambda program, operators: program)
    # For each list of samples, it would search the stack for a test of PyTorch's own, slowly.
    for module in opinfo, common_utils:
        monkeypatch.setattr(module, "extract_test_fn", lambda: None)
    # For each sample, it would seed every kind of GPU too, and record the stack for each.
    monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)
    chooser = random.Random(f"{op.full_name} {number} {SEED}")
    # If PyTorch cannot export a sample in any form, another is drawn.
    for label, make, dynamic in (x for _ in range(4) for x in draws(op, chooser, number)):
        try:
            call, inputs = make()
            theirs = copy.deepcopy(inputs)
            expected, program = call(*theirs), export(call, *inputs, dynamic=dynamic)
        except Exception as error:  # PyTorch lacks this form for this dtype, or cannot export it.
            last_error = error
            continue
        print(label)
        ours = copy.deepcopy(inputs)
        actual = flambeau.compile(program, target=TARGET, threads=2)(*ours)
        try:
            assert_same((actual, ours), (expected, theirs))
        except AssertionError:
            wider = wider_dtypes(op)
            if not any(x.dtype in wider for x in inputs):
                raise
            wide = tuple(x.to(wider.get(x.dtype, x.dtype), copy=True) for x in inputs)
            pairs = zip(
                *map(pytree.tree_leaves, ((call(*wide), wide), (expected, theirs))), strict=True
            )
            assert_same((actual, ours), [x if x is None else x.to(y.dtype) for x, y in pairs])
        return
    raise last_error
