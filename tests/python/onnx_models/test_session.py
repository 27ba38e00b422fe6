"""`flambeau.onnx` in place of `onnxruntime`."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import flambeau
import flambeau.onnx as ort
import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_graphs import parsed, randn, session


def layer(weight=1.0):
    text = """layer (float[n, 4] x, int64[?] k) => (float[n, 4] y, int64 count) {
      y = MatMul(x, w)
      count = ReduceSum<keepdims = 0>(k)
    }"""
    return parsed(text, w=weight * np.eye(4, dtype=np.float32))


FEED = {"x": randn(3, 4), "k": np.array([1, 2])}


def test_it_describes_a_model_as_onnx_runtime_does():
    model = layer()
    model.producer_name, model.model_version, model.doc_string = "maker", 7, "text"
    onnx.helper.set_model_props(model, {"labels": "a\nb"})
    ours, theirs = session(model), onnxruntime.InferenceSession(model.SerializeToString())
    for ask in "get_inputs", "get_outputs":
        expected = [(x.name, x.type, x.shape) for x in getattr(theirs, ask)()]
        assert list(map(dataclasses.astuple, getattr(ours, ask)())) == expected
    for name, value in dataclasses.asdict(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)


def test_outputs_come_by_name_and_lists_take_the_inputs_dtype():
    ours = session(layer())
    count, y = ours.run(["count", "y"], {"k": [4, 5], "x": [[1, 2, 3, 4]]})
    assert (count, y.dtype, y.tolist()) == (9, np.float32, [[1, 2, 3, 4]])
    np.testing.assert_array_equal(ours.run([], {**FEED, "x": randn(4, 3).T})[0], randn(4, 3).T)


@pytest.mark.parametrize(
    ("outputs", "feed", "message"),
    [
        (["z"], FEED, "no output 'z'"),
        (None, {"x": FEED["x"]}, r"expected the inputs \['x', 'k'\]"),
        (None, {**FEED, "w": 1}, "got.*'w'"),
        (None, {**FEED, "x": np.ones((3, 4))}, "'x'.*float32"),
        (None, {**FEED, "x": randn(3, 5)}, "'x'.*axis 1 to have size 4"),
        (None, {**FEED, "x": randn(4)}, "'x'.*rank 2"),
        (None, {**FEED, "x": [[1], [1, 2]]}, "input 'x'"),
    ],
)
def test_a_bad_call_names_its_cause_and_compiles_nothing(outputs, feed, message, monkeypatch):
    ours = session(layer())
    monkeypatch.delattr(ort, "build")
    with pytest.raises(flambeau.InputError, match=message):
        ours.run(outputs, feed)
    assert ours.run(None, FEED)[1] == 3


def test_threads_share_a_session():
    ours, inputs = session(layer(2)), [randn(n % 9, 4) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: ours.run(["y"], {**FEED, "x": x})[0], inputs)
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y, 2 * x)


def test_the_disk_cache_follows_the_weights(tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    for weight in 2, 3:
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(
            layer(weight), path, save_as_external_data=True, location="data", size_threshold=0
        )
        np.testing.assert_array_equal(session(path).run(None, FEED)[0], weight * FEED["x"])
    monkeypatch.delattr(ort, "build")
    np.testing.assert_array_equal(session(str(path)).run(None, FEED)[0], 3 * FEED["x"])


def test_it_needs_nowhere_to_write_and_outlives_its_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMBEAU_CACHE", "/proc/none")
    onnx.save(layer(), path := tmp_path / "m.onnx")
    first, second = session(path), session(path)
    onnx.save(layer(2), path)
    np.testing.assert_array_equal(first.run(None, FEED)[0], FEED["x"])
    with pytest.raises(flambeau.FormatError, match="has been written to"):
        second.run(None, {**FEED, "x": randn(0, 4)})
    third = session(path)
    path.unlink()
    assert third.run(None, {**FEED, "x": randn(0, 4)})[0].shape == (0, 4)


def test_options():
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_free_dimension_override_by_name("n", 3)
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        ours = ort.InferenceSession(layer().SerializeToString(), options, providers=providers)
    assert ours.get_providers() == ["CPUExecutionProvider"]
    ours.disable_fallback()
    run_options = ort.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert ours.run(["count"], FEED, run_options) == [3]
    for refused in (
        lambda: options.add_session_config_entry("session.set_denormal_as_zero", "1"),
        lambda: options.register_custom_ops_library("ops.so"),
        lambda: options.add_initializer("w", None),
    ):
        with pytest.raises(flambeau.UnsupportedError):
            refused()
    with pytest.raises(AttributeError):
        options.intra_op_threads = 2


def test_it_needs_neither_torch_nor_onnx(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    program = """import sys, flambeau.onnx as ort
assert ort.InferenceSession("m.onnx").run(["count"], {"x": [[0] * 4], "k": [2, 3]}) == [5]
assert not {"torch", "onnx", "onnxruntime", "google"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
