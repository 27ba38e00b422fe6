"""ONNX's own node tests: one for each operator, or all of them with `-m slow`."""

import functools
import random
import warnings

import flambeau
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from support.onnx_graphs import session

DRAWN = "bernoulli", "multinomial", "random", "training_dropout"
# The tests whose names have one of these are refused.
UNSUPPORTED = (
    *("training_mode", "test_pack", "test_unpack", "dequantizepacked", "melweightmatrix"),
    *("col2im_5d", "roialign_mode_max", "image_decoder", "test_optional"),
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
SHARDS = 4


@functools.cache
def cases():
    def is_plain(x):
        return isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases()
    return [
        case
        for case in found
        if all(is_plain(x) and x.dtype.kind in "biuf" for side in case.data_sets[0] for x in side)
        and [(x.domain, x.version >= 11) for x in case.model.opset_import] == [("", True)]
        and not any(word in case.name for word in DRAWN + UNSUPPORTED)
    ]


def answer(case, fed, is_dynamic):
    """The inputs after the first `fed` become constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = zip(model.graph.input, case.data_sets[0][0], strict=True)
    feeds = {port.name: np.asarray(x) for port, x in inputs}
    for name in list(feeds)[fed:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    del model.graph.input[fed:]
    for port in model.graph.input if is_dynamic else ():
        for size in port.type.tensor_type.shape.dim:
            if size.dim_value != 0:  # A model that works only on empty inputs must declare them.
                size.Clear()
    return session(model).run(None, feeds)


def check(case, is_dynamic):
    try:
        results = answer(case, len(case.model.graph.input), is_dynamic)
    except flambeau.UnsupportedError:  # Axes, for example, must be constants.
        results = answer(case, 1, is_dynamic)
    for actual, expected in zip(results, map(np.asarray, case.data_sets[0][1]), strict=True):
        unit = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-5}.get(expected.dtype.name, 0)
        largest = min(float(np.abs(expected[np.isfinite(expected)]).max(initial=1)), 1e4)
        rtol = unit and max(case.rtol, unit)
        np.testing.assert_allclose(
            actual, expected, rtol, unit * largest, err_msg=case.name, strict=True
        )


@pytest.mark.parametrize("shard", range(SHARDS))
def test_one_case_of_each_operator(shard):
    choose = random.Random(0)
    shuffled = choose.sample(cases(), len(cases()))
    chosen = {x.model.graph.node[0].op_type: x for x in shuffled if len(x.model.graph.node) == 1}
    assert len(chosen) > 160
    for case in list(chosen.values())[shard::SHARDS]:
        check(case, is_dynamic=choose.random() < 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case(shard, is_dynamic):
    for case in cases()[shard::SHARDS]:
        check(case, is_dynamic)
