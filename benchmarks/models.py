"""The models that are timed, each with the inputs of one call."""

import os
from collections.abc import Callable
from functools import partial

import timm
import torch
import transformers
from torch import nn

Workload = tuple[nn.Module, tuple[torch.Tensor, ...]]


# With no network, a model of the same shape has random weights.
CONFIGS = {
    "google-bert/bert-base-uncased": transformers.BertConfig,
    "sentence-transformers/all-MiniLM-L6-v2": partial(
        transformers.BertConfig, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    ),
    "openai-community/gpt2": transformers.GPT2Config,
    "openai/whisper-tiny": transformers.WhisperConfig,
}


class Pretrained(nn.Module):
    """A transformers model that takes its inputs in order, and gives its main output."""

    def __init__(self, name: str, head: str = "") -> None:
        super().__init__()
        kind = getattr(transformers, f"AutoModel{head}")
        is_random = os.environ.get("HF_HUB_OFFLINE") == "1" and name in CONFIGS
        self.model = kind.from_config(CONFIGS[name]()) if is_random else kind.from_pretrained(name)
        self.model.config.use_cache = False

    def forward(self, first: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (self.model(first) if mask is None else self.model(first, attention_mask=mask))[0]


def language(name: str, batch: int, length: int, head: str = "") -> Workload:
    ids = torch.randint(999, 9999, (batch, length))
    return Pretrained(name, head), (ids, torch.ones_like(ids))


def vision(name: str) -> Workload:
    """Timing needs no trained weights, but the check needs signals of a sane size."""
    model = timm.create_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.constant_(layer.weight, 0.5)
            layer.momentum = None
    model.train()(torch.randn(2, 3, 224, 224))
    return model, (torch.randn(1, 3, 224, 224),)


def whisper_encoder() -> Workload:
    model = Pretrained("openai/whisper-tiny")
    model.model = model.model.encoder
    return model, (torch.randn(1, 80, 3000),)


def image_decoder() -> Workload:
    layers: list[nn.Module] = [nn.Conv2d(4, 256, 3, padding=1)]
    widths = [256, 256, 256, 128, 128, 64, 3]
    for depth in range(6):
        if depth in (2, 4):
            layers.append(nn.Upsample(scale_factor=2))
        convolution = nn.Conv2d(widths[depth], widths[depth + 1], 3, padding=1)
        layers += [nn.GroupNorm(32, widths[depth]), nn.SiLU(), convolution]
    return nn.Sequential(*layers), (torch.randn(1, 4, 32, 32),)


def tiny_mlp() -> Workload:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), (torch.randn(1, 64),)


MODELS: dict[str, Callable[[], Workload]] = {
    "resnet50": partial(vision, "resnet50"),
    "mobilenet_v3": partial(vision, "mobilenetv3_large_100"),
    "convnext_tiny": partial(vision, "convnext_tiny"),
    "vit_base": partial(vision, "vit_base_patch16_224"),
    "bert_base": partial(language, "google-bert/bert-base-uncased", 1, 128),
    "minilm": partial(language, "sentence-transformers/all-MiniLM-L6-v2", 8, 64),
    "gpt2": partial(language, "openai-community/gpt2", 1, 32, "ForCausalLM"),
    "whisper_encoder": whisper_encoder,
    "image_decoder": image_decoder,
    "lstm": lambda: (nn.LSTM(80, 256, 2, batch_first=True), (torch.randn(1, 100, 80),)),
    "tiny_mlp": tiny_mlp,
}

# The schedules were made without looking at these.
HELD_OUT: dict[str, Callable[[], Workload]] = {
    "resnet18": partial(vision, "resnet18"),
    "mobilenet_v2": partial(vision, "mobilenetv2_100"),
    "inception_v3": partial(vision, "inception_v3"),
    "distilbert": partial(language, "distilbert/distilbert-base-uncased", 1, 128),
    "dinov2_small": lambda: (Pretrained("facebook/dinov2-small"), (torch.randn(1, 3, 224, 224),)),
}
