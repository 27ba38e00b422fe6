"""Each engine compiles a module, and gives a call of it on its own kind of array."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import flambeau
import torch

Inputs = tuple[torch.Tensor, ...]
Call = Callable[[], Any]


def with_flambeau(module: torch.nn.Module, inputs: Inputs, threads: int, **options: Any) -> Call:
    model = flambeau.compile(module, inputs, threads=threads, **options)
    return partial(model, *(x.numpy() for x in inputs))


def with_eager(module: torch.nn.Module, inputs: Inputs, _threads: int) -> Call:
    return partial(module, *inputs)


def with_inductor(module: torch.nn.Module, inputs: Inputs, _threads: int) -> Call:
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        torch._inductor.aoti_compile_and_package(
            torch.export.export(module, inputs),
            package_path=file.name,
            inductor_configs={"freezing": True},
        )
        return partial(torch._inductor.aoti_load_package(file.name), *inputs)


def with_onnxruntime(
    module: torch.nn.Module, inputs: Inputs, threads: int, *, int8: bool = False
) -> Call:
    import onnxruntime

    graph = torch.onnx.export(module, inputs, verbose=False).model_proto
    feed = {port.name: x.numpy() for port, x in zip(graph.graph.input, inputs, strict=True)}
    stored = (
        quantised_onnx(graph, feed, is_transformer(module)) if int8 else graph.SerializeToString()
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return partial(onnxruntime.InferenceSession(stored, settings).run, None, feed)


def quantised_onnx(graph: Any, feed: dict[str, Any], is_dynamic: bool) -> bytes:
    """With weights of seven bits, without which its sums saturate on AVX2."""
    from onnxruntime import quantization

    graph.graph.ClearField("value_info")  # The quantiser would leave these shapes out of date.
    options = {"per_channel": True, "reduce_range": True}
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        if is_dynamic:
            quantization.quantize_dynamic(graph, file.name, ["MatMul", "Gemm"], **options)
        else:
            samples = SimpleNamespace(get_next=partial(next, iter([feed]), None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                graph, file.name, samples, activation_type=unsigned, **options
            )
        return Path(file.name).read_bytes()


def with_openvino(
    module: torch.nn.Module, inputs: Inputs, threads: int, *, int8: bool = False
) -> Call:
    os.environ["CI"] = os.environ["NNCF_CI"] = "true"  # Or else they send usage statistics.
    import openvino

    graph = openvino.convert_model(torch.export.export(module, inputs))
    arrays = [x.numpy() for x in inputs]
    if int8:
        import nncf

        kind = nncf.ModelType.TRANSFORMER if is_transformer(module) else None
        with contextlib.redirect_stdout(None):
            graph = nncf.quantize(graph, nncf.Dataset([arrays]), model_type=kind)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True).to_tuple()


def is_transformer(module: torch.nn.Module) -> bool:
    return any(isinstance(layer, torch.nn.LayerNorm) for layer in module.modules())


ENGINES = {
    "flambeau": with_flambeau,
    "eager": with_eager,
    "inductor": with_inductor,
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
}
