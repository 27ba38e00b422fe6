"""Races each form of `quantize` against float32 and the peers' int8, on real inputs."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import flambeau
import timm
import torch
import transformers
from engines import Call, Inputs, with_flambeau, with_onnxruntime, with_openvino
from matplotlib.figure import Figure
from models import Pretrained, Workload
from race import race, speed_over
from sklearn.datasets import load_sample_images
from tables import parser_for, quieten, table, write_page
from torch import nn
from torch.utils._pytree import tree_leaves

THREADS = 2
TEXT = Path("/usr/share/common-licenses/GPL-3")


def photographs() -> list[torch.Tensor]:
    """scikit-learn's two, each whole, mirrored, and in its left and its right half."""
    wholes = [torch.tensor(x).movedim(2, 0)[None] / 255 for x in load_sample_images().images]
    views = [view for x in wholes for view in (x, x.flip(3), *x.chunk(2, 3))]
    resize = partial(nn.functional.interpolate, size=224, mode="bilinear", antialias=True)
    return [(resize(x).contiguous() - 0.45) / 0.225 for x in views]


def seeing(make: Callable[[], nn.Module]) -> Workload:
    return make().eval(), (photographs()[0],)


def passages(name: str, batch: int, length: int, first: int = 1) -> Inputs:
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(name), TEXT.read_text().split()
    texts = [" ".join(words[row * length :][:length]) for row in range(first, first + batch)]
    ids = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids
    return ids, torch.ones_like(ids)


def reading(name: str, batch: int, length: int, head: str = "") -> Workload:
    return Pretrained(name, head).eval(), passages(name, batch, length)


def resnet(depth: int) -> nn.Module:
    return timm.create_model(f"hf_hub:timm/resnet{depth}.a1_in1k", pretrained=True)


MODELS: dict[str, Callable[[], Workload]] = {
    "resnet50": partial(seeing, partial(resnet, 50)),
    "resnet18": partial(seeing, partial(resnet, 18)),
    "vit_base": partial(
        seeing, partial(Pretrained, "google/vit-base-patch16-224", "ForImageClassification")
    ),
    "dinov2_small": partial(seeing, partial(Pretrained, "facebook/dinov2-small")),
    "bert_base": partial(reading, "google-bert/bert-base-uncased", 1, 128),
    "minilm": partial(reading, "sentence-transformers/all-MiniLM-L6-v2", 8, 64),
    "gpt2": partial(reading, "openai-community/gpt2", 1, 32, "ForCausalLM"),
}
FORMS = ["int16", "int8", "w8a8"]
PEERS = {
    "ONNX Runtime int8": partial(with_onnxruntime, int8=True),
    "OpenVINO int8": partial(with_openvino, int8=True),
}
ENGINES = {
    "float32": with_flambeau,
    **{form: partial(with_flambeau, quantize=form) for form in FORMS},
    **PEERS,
}


def measured(model: str, engine: Callable[..., Call]) -> tuple[Call, float]:
    """Finds the distance from eager's output, over that output's norm."""
    module, inputs = MODELS[model]()
    expected, call = module(*inputs), engine(module, inputs, THREADS)
    actual = torch.as_tensor(tree_leaves(call())[0])
    return call, float((actual - expected).norm() / expected.norm())


@dataclass
class Result:
    model: str
    turns: dict[str, list[float]]
    errors: dict[str, float]

    def speed(self, engine: str) -> float:
        return speed_over(self.turns[engine], self.turns["float32"])

    def over_peers(self) -> float:
        return min(speed_over(self.turns["w8a8"], self.turns[peer]) for peer in PEERS)

    def row(self) -> list[str]:
        cells = [f"{self.speed(e):.2f}x, {self.errors[e]:.1e}" for e in [*FORMS, *PEERS]]
        milliseconds = median(self.turns["float32"]) * 1e3
        return [self.model, f"{milliseconds:.3g}", *cells, f"{self.over_peers():.2f}x"]


def summary(results: list[Result]) -> Iterator[list[str]]:
    engines = [*FORMS, *PEERS]
    for name, average in ("Geometric mean", geometric_mean), ("Median", median):
        speeds = (f"{average([r.speed(engine) for r in results]):.2f}x" for engine in engines)
        yield [name, "", *speeds, f"{average([r.over_peers() for r in results]):.2f}x"]
    errors = (f"{max(r.errors[engine] for r in results):.1e}" for engine in engines)
    yield ["Largest error", "", *errors, ""]


def draw(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for engine in [*FORMS, *PEERS]:
        errors, speeds = [r.errors[engine] for r in results], [r.speed(engine) for r in results]
        axes.scatter(errors, speeds, label=engine, marker="x" if engine in PEERS else "o")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Relative error", ylabel="Speed over Flambeau's float32")
    axes.legend(loc="lower left")
    figure.savefig(path)


def from_pt2e(reduce_range: bool) -> tuple[Call, list[str]]:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    module, images = resnet(50).eval(), photographs()
    inputs: Inputs = (images[0],)
    weights = sum(weight.nbytes for weight in module.parameters())
    config = x86.get_default_x86_inductor_quantization_config(reduce_range=reduce_range)
    quantiser = x86.X86InductorQuantizer().set_global(config)
    observed = prepare_pt2e(torch.export.export(module, inputs).module(), quantiser)
    for image in images:
        observed(image)
    theirs = convert_pt2e(observed)
    ours = flambeau.compile(torch.export.export(theirs, inputs), threads=THREADS)
    same = sum(int(ours(image).argmax() == theirs(image).argmax()) for image in images)
    with tempfile.NamedTemporaryFile() as file:
        ours.save(file.name)
        share = Path(file.name).stat().st_size / weights
    return partial(ours, images[0].numpy()), [f"{same} of {len(images)}", f"{share:.0%}"]


def pt2e_rows(rounds: int) -> list[list[str]]:
    ours: dict[str, Any] = {
        "default": partial(from_pt2e, False),
        "`reduce_range=True`": partial(from_pt2e, True),
    }
    peer = {"peer": partial(measured, "resnet50", PEERS["ONNX Runtime int8"])}
    turns, findings = race(ours | peer, THREADS, rounds)
    head = ["PT2E ResNet-50", "Over ONNX Runtime int8", "PyTorch's top class", "File over float32"]
    rows = ([e, f"{speed_over(turns[e], turns['peer']):.2f}x", *findings[e]] for e in ours)
    return [head, *rows]


def parse_options(description: str, rounds: int, page: str) -> argparse.Namespace:
    parser = parser_for(description, page)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def raced(model: str, engines: dict[str, Any], rounds: int) -> Result:
    builds: dict[str, Any] = {name: partial(measured, model, engines[name]) for name in engines}
    return Result(model, *race(builds, THREADS, rounds))


def main() -> None:
    options = parse_options(__doc__, 15, "quantised")
    quieten()
    results = []
    for model in options.models:
        results.append(raced(model, ENGINES, options.rounds))
        print(*results[-1].row(), sep=" | ", flush=True)
    chart = options.output.with_suffix(".png")
    draw(results, chart)
    head = ["Model", "float32, ms", *FORMS, *PEERS, "w8a8 over the faster peer"]
    parts = [
        "Each cell has the speed over Flambeau's float32, and the relative error.",
        table([head, *(result.row() for result in results), *summary(results)]),
        f"![Speed against error, with a mark for each model]({chart.name})",
        table(pt2e_rows(options.rounds)),
    ]
    write_page(options.output, THREADS, parts)


if __name__ == "__main__":
    main()
