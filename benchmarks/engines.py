"""Each engine compiles a module, and gives a call of it on its own kind of array."""

import contextlib
import copy
import os
import tempfile
import timeit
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
            inductor_configs={"freezing": True, "max_autotune": True},
        )
        return partial(torch._inductor.aoti_load_package(file.name), *inputs)


def with_torch_compile(module: torch.nn.Module, inputs: Inputs, _threads: int) -> Call:
    return partial(torch.compile(module), *inputs)


def with_onnxruntime(
    module: torch.nn.Module,
    inputs: Inputs,
    threads: int,
    *,
    int8: bool = False,
    plain: bool = False,
) -> Call:
    """With `plain`, it does not try its transformer optimiser."""
    import onnxruntime

    graph = torch.onnx.export(module, inputs, verbose=False).model_proto
    feed = {port.name: x.numpy() for port, x in zip(graph.graph.input, inputs, strict=True)}
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads

    def call_of(stored: bytes) -> Call:
        return partial(onnxruntime.InferenceSession(stored, settings).run, None, feed)

    if int8:
        return call_of(quantised_onnx(graph, feed, is_transformer(module)))
    if plain or not is_transformer(module):
        return call_of(graph.SerializeToString())
    calls = [call_of(form.SerializeToString()) for form in (graph, optimised_onnx(graph, module))]
    seconds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(9)]
    return calls[int(torch.tensor(seconds).median(0).values.argmin())]


def optimised_onnx(graph: Any, module: torch.nn.Module) -> Any:
    """By ONNX Runtime's transformer optimiser, with the fusions for the model's family."""
    from onnxruntime.transformers import optimizer

    name = type(getattr(module, "model", module)).__name__.lower()
    families = {"gpt2": "gpt2", "whisper": "bart", "vision": "vit", "dinov2": "vit"}
    family = next((family for part, family in families.items() if part in name), "bert")
    return optimizer.optimize_model(copy.deepcopy(graph), family, opt_level=0).model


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


def import_openvino() -> Any:
    os.environ["CI"] = os.environ["NNCF_CI"] = "true"  # Or else they send usage statistics.
    import openvino

    return openvino


def with_openvino(
    module: torch.nn.Module,
    inputs: Inputs,
    threads: int,
    *,
    int8: bool = False,
    bfloat16: bool = False,
) -> Call:
    """With `int8` or `bfloat16`, it keeps its default, which is bfloat16 where the CPU has it."""
    openvino = import_openvino()
    graph = openvino.convert_model(torch.export.export(module, inputs))
    arrays = [x.numpy() for x in inputs]
    if int8:
        import nncf

        kind = nncf.ModelType.TRANSFORMER if is_transformer(module) else None
        with contextlib.redirect_stdout(None):
            graph = nncf.quantize(graph, nncf.Dataset([arrays]), model_type=kind)
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads}
    if not (int8 or bfloat16):
        settings["INFERENCE_PRECISION_HINT"] = "f32"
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
# The same peers, as they run when nobody sets an option.
DEFAULTS = {
    "eager": with_eager,
    "inductor": with_torch_compile,
    "onnxruntime": partial(with_onnxruntime, plain=True),
    "openvino": partial(with_openvino, bfloat16=True),
}
