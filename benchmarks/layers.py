"""Races single layers, drawn from real models, against ONNX Runtime and OpenVINO.

A network's total hides a slow layer. This sweep looks for one.
"""

import copy
import importlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import flambeau
import timm
import torch
import torchvision
import transformers
from engines import ENGINES, Call, import_openvino
from race import race, speed_over
from tables import averages, parser_for, quieten, table, write_page
from torch import nn

THREADS, SLOW = 2, 0.7
PEERS = "onnxruntime", "openvino"
# In multiply-adds. A smaller layer would time only the call.
LEAST_WORK, MOST_WORK = 1 << 20, 1 << 32
DTYPES = [torch.float32] * 6 + [torch.float16, torch.bfloat16]
IMAGE_MODELS = """resnet50 resnext50_32x4d regnety_016 regnetx_008 efficientnet_b0 mixnet_m
    mobilenetv3_large_100 convnext_tiny inception_v3 densenet121 xception41 res2net50_26w_4s
    inception_next_tiny fastvit_t8 swin_tiny_patch4_window7_224 vit_small_patch16_224 vgg11"""
Model = tuple[Callable[..., object], tuple[int, ...]]


@dataclass
class Layer:
    module: nn.Module  # On the meta device.
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        settings = str(self.module).replace(", bias=False", "").replace("kernel_size=", "")
        return f"`{settings}` on {list(self.shape)}, {str(self.dtype).removeprefix('torch.')}"


def models() -> Iterator[Model]:
    for name in IMAGE_MODELS.split():
        yield timm.create_model(name), (1, 3, 224, 224)
    for name in "deeplabv3_resnet50", "lraspp_mobilenet_v3_large":
        yield torchvision.models.get_model(name, weights_backbone=None), (1, 3, 257, 257)
    for name in "r3d_18", "r2plus1d_18", "shufflenet_v2_x1_0":
        yield torchvision.models.get_model(name), (1, 3, *[8] * name.endswith("18"), 112, 112)
    yield torchvision.models.get_model("s3d"), (1, 3, 16, 224, 224)
    yield transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()), (1, 48_000)
    yield transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig()), (1, 100, 80)
    yield transformers.DacModel(transformers.DacConfig()).decoder, (1, 1024, 40)
    yield transformers.DPTForDepthEstimation(transformers.DPTConfig()), (1, 3, 384, 384)


def kind_of(module: nn.Module) -> tuple[object, ...]:
    if isinstance(module, nn.Linear):
        return ("Linear",)
    grouping = (module.groups > 1) + (module.groups == module.in_channels > 1)
    settings = module.kernel_size, module.stride, module.dilation
    return type(module).__name__, grouping, *(max(setting) > 1 for setting in settings)


def layers_by_kind() -> list[list[Layer]]:
    found: dict[object, dict[str, Layer]] = defaultdict(dict)

    def note(module: nn.Module, inputs: tuple[torch.Tensor, ...], y: torch.Tensor) -> None:
        if not isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            return
        if type(module).__module__.startswith("torch.nn.modules"):
            counted = inputs[0] if getattr(module, "transposed", False) else y
            if LEAST_WORK <= counted.numel() * module.weight[0].numel() <= MOST_WORK:
                layer = Layer(module, tuple(inputs[0].shape))
                found[kind_of(module)][str(layer)] = layer

    with torch.device("meta"), nn.modules.module.register_module_forward_hook(note):
        for model, shape in models():
            model.eval()(torch.empty(shape))
    return [list(layers.values()) for layers in found.values()]


def drawn(count: int, seed: int) -> list[Layer]:
    """Takes from each kind in turn, so that the rare kinds are not missed."""
    chooser, kinds, layers = random.Random(seed), layers_by_kind(), []
    for kind in kinds:
        chooser.shuffle(kind)
    while len(layers) < count and any(kinds):
        layers += [kind.pop() for kind in kinds if kind]
    for layer in layers:
        layer.dtype = chooser.choice(DTYPES)
    return layers[:count]


def build(layer: Layer, engine: str) -> tuple[Call, None]:
    """The peers get float32, which is the type that they compute half-precision layers in."""
    module = copy.deepcopy(layer.module).to_empty(device="cpu")
    module.reset_parameters()
    x = torch.randn(layer.shape)
    if engine != "flambeau":
        return ENGINES[engine](module, (x,), THREADS), None
    module, x = module.to(layer.dtype), x.to(layer.dtype)
    call = partial(flambeau.compile(module, (x,), threads=THREADS), x)
    expected = module.float()(x.float())
    tolerance = max(1e-4, torch.finfo(layer.dtype).eps) * expected.abs().max().item()
    torch.testing.assert_close(call().float(), expected, rtol=0, atol=tolerance)
    return call, None


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__, "layers")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", type=int, nargs="+", help="layers by their printed numbers")
    options = parser.parse_args()
    quieten()
    torch.set_num_threads(1)  # Each engine is a fork of this process.
    load_peers()
    speeds = {}
    for number, layer in enumerate(drawn(options.count, options.seed)):
        if options.only and number not in options.only:
            continue
        builds = {engine: partial(build, layer, engine) for engine in ("flambeau", *PEERS)}
        turns = race(builds, THREADS, options.rounds)[0]
        ours = turns.pop("flambeau")
        speed = speeds[str(layer)] = min(speed_over(ours, theirs) for theirs in turns.values())
        print(f"{number} {speed:.2f}x {1000 * min(ours):.3f} ms {layer}", flush=True)
    slow = sorted((name for name in speeds if speeds[name] < SLOW), key=speeds.__getitem__)
    parts = [
        f"Over {len(speeds)} layers, Flambeau's speed over the faster of ONNX Runtime and "
        f"OpenVINO is {averages(speeds.values())}.",
        table([[f"Under {SLOW}x", "Speed"], *([name, f"{speeds[name]:.2f}x"] for name in slow)]),
    ]
    write_page(options.output, THREADS, parts)


def load_peers() -> None:
    """Their imports take seconds, which each fork would otherwise spend again."""
    import_openvino()
    importlib.import_module("onnxruntime")
    torch.onnx.export(nn.Linear(1, 1).eval(), (torch.ones(1),), verbose=False)


if __name__ == "__main__":
    main()
