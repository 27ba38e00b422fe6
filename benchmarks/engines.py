"""Each engine compiles a module in float32, and gives a call of it on its own kind of array."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import flambeau
import torch

Inputs = tuple[torch.Tensor, ...]
Call = Callable[[], Any]


def with_flambeau(module: torch.nn.Module, inputs: Inputs, threads: int) -> Call:
    return partial(flambeau.compile(module, inputs, threads=threads), *(x.numpy() for x in inputs))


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


def with_onnxruntime(module: torch.nn.Module, inputs: Inputs, threads: int) -> Call:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    exported = torch.onnx.export(module, inputs, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), settings)
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)


def with_openvino(module: torch.nn.Module, inputs: Inputs, threads: int) -> Call:
    os.environ["CI"] = "true"  # Or else it sends usage statistics.
    import openvino

    graph = openvino.convert_model(torch.export.export(module, inputs))
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(graph, "CPU", settings).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    return lambda: request.infer(arrays, share_inputs=True).to_tuple()


ENGINES = {
    "flambeau": with_flambeau,
    "eager": with_eager,
    "inductor": with_inductor,
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
}
