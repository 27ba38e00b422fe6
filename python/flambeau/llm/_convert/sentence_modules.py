"""Reads what sentence-transformers does around a model: its prompts, pooling and further layers."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from flambeau._errors import UnsupportedError
from flambeau.llm._convert.library import reading
from flambeau.llm._hub import TRANSFORMER_CONFIGS, modules_in, weight_files

# Each mode of pooling, and the flag that older files have for it, in the order of their results.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_POOLED = "sentence_embedding"
# Settings of the first module that are not implemented, each with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_output_name": ("token_embeddings", "scores"),
    **dict.fromkeys(("processing_kwargs", "query_expansion", "model_args", "config_args"), ()),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs", "model_kwargs", "config_kwargs"), ()),
}


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation = activation_named(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Any:
        y = self.activation(self.linear(x))
        return y + self.residual(x) if self.residual else y


class _Normalise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x)


class SentenceModules:
    """A folder that has none of these files gets sentence-transformers' defaults."""

    def __init__(self, folder: Path) -> None:
        self.pooling, self.pools_prompt = ["mean"], True
        self.layers = nn.Sequential()
        """They follow the pooling."""
        self.of_transformer: dict[str, Any] = next(
            filter(None, (_json_in(folder / x) for x in TRANSFORMER_CONFIGS)), {}
        )
        self.of_model = _json_in(folder / "config_sentence_transformers.json")
        for name, neutral in _NEUTRAL.items():
            if (value := self.of_transformer.get(name)) and value not in neutral:
                raise UnsupportedError(
                    f"its transformer module sets {name}, which is not supported"
                )
        if "message" in (self.of_transformer.get("modality_config") or ()):
            raise UnsupportedError("its texts go through a chat template, which is not supported")
        steps = modules_in(folder)
        if steps and steps[0] != ("Transformer", ""):
            raise UnsupportedError(f"its first module is a {steps[0][0]}, and not its transformer")
        for position, (kind, path) in enumerate(steps[1:]):
            with reading(f"the {kind} in {folder / path}"):
                self._add(kind, folder / path, is_first=position == 0)

    @property
    def normalises(self) -> bool:
        return len(self.layers) > 0 and isinstance(self.layers[-1], _Normalise)

    def _add(self, kind: str, folder: Path, is_first: bool) -> None:
        config = _json_in(folder / "config.json")
        if is_first != (kind == "Pooling") or kind not in (
            "Pooling",
            "Dense",
            "LayerNorm",
            "Normalize",
            "Dropout",
        ):
            raise UnsupportedError(
                f"its module {kind} is not supported there; after the transformer and a Pooling, "
                "there may be Dense, LayerNorm and Normalize"
            )
        if names := {config.get(f"module_{x}_name") for x in ("input", "output")} - {None, _POOLED}:
            raise UnsupportedError(
                f"its module {kind} works on {names.pop()}, which is not supported"
            )
        if kind == "Pooling":
            if not config:
                raise ValueError("it has no config.json")
            flagged = [mode for mode, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
            modes = config.get("pooling_mode") or flagged or "mean"
            self.pooling = [modes] if isinstance(modes, str) else list(modes)
            self.pools_prompt = config.get("include_prompt", True)
            if unknown := set(self.pooling) - _FLAGS.keys():
                raise UnsupportedError(f"it pools by {unknown.pop()}, which is not supported")
        elif kind == "Normalize":
            self.layers.append(_Normalise())
        elif kind != "Dropout":
            weights = safetensors.torch.load_file(folder / weight_files(folder)[0])
            layer = _Dense(config) if kind == "Dense" else nn.LayerNorm(len(weights["norm.bias"]))
            layer.load_state_dict({name.removeprefix("norm."): x for name, x in weights.items()})
            self.layers.append(layer.requires_grad_(False))


def activation_named(path: str) -> nn.Module:
    """A checkpoint names a class. Only one of `torch.nn` is made, so none of its own code runs."""
    kind = getattr(torch.nn, path.rpartition(".")[2], None)
    if not (path.startswith("torch.") and isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UnsupportedError(f"its activation {path!r:.80} is not one of torch.nn")
    return kind()


def _json_in(file: Path) -> dict[str, Any]:
    with reading(file):
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
