"""Small ONNX models from ONNX's text syntax, and their comparison with ONNX Runtime."""

import flambeau.onnx
import numpy as np
import onnx
import onnxruntime

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(3)


def parsed(text, opset=18, **weights):
    opsets = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def session(model):
    is_proto = isinstance(model, onnx.ModelProto)
    return flambeau.onnx.InferenceSession(model.SerializeToString() if is_proto else model)


def randn(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def agree(model, *feeds, tolerance=1e-5):
    """Returns Flambeau's session. `tolerance` is a share of each output's largest magnitude."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # AVX2 would saturate.
    ours, theirs = session(source), onnxruntime.InferenceSession(source, options)
    for feed in feeds:
        for actual, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            allowed = tolerance * np.abs(expected).max(initial=0) * (expected.dtype.kind == "f")
            np.testing.assert_allclose(actual, expected, 0, allowed, strict=True)
    return ours
