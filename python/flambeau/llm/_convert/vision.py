"""Finds how a model takes images, from its processor and from examples, and checks the result."""

from __future__ import annotations

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.export import Dim

from flambeau import _runtime
from flambeau._errors import UnsupportedError
from flambeau._model import Model
from flambeau.llm._convert import tower
from flambeau.llm._convert.check import agree
from flambeau.llm._convert.methods import Step
from flambeau.llm._convert.reference_cache import ReferenceCache
from flambeau.llm._images import columns_of, inputs_of, prepare
from flambeau.llm._llm import LLM

# Heights and widths. The first is run, and is narrow so that it has few tiles. The last is
# exported.
_EXAMPLES = (100, 390), (450, 150), (700, 900)
# In which layers an image's tokens may see one another, by whether a layer has a sliding window.
_BOTH_WAYS: list[set[bool]] = [set(), {False, True}, {True}]


class Vision:
    def __init__(self, model: Any, processor: Any) -> None:
        """Runs the model as it is, on a chat with an image."""
        random = np.random.default_rng(0)
        images = [Image.fromarray(random.integers(0, 256, (*x, 3), np.uint8)) for x in _EXAMPLES]
        self._arrays = [prepare(processor, image)[1] for image in images]
        taken = inspect.signature(model.base_model.get_image_features).parameters
        used = {name: np.asarray(x) for name, x in self._arrays[0].items() if name in taken}
        self._size_shapes = {
            name: x.shape
            for name, x in used.items()
            if x.dtype.kind == "i" and all(np.size(each[name]) <= 3 for each in self._arrays)
        }
        self._settings = {
            "processor": type(processor).__name__,
            "files": _files_of(processor),
            "placeholder": processor.image_token,
            "arrays": [name for name in used if name not in self._size_shapes],
            "sizes": list(self._size_shapes),
            "has_axes": hasattr(model.base_model, "get_rope_index"),
        }
        parts = [{"type": "image", "image": images[0]}, {"type": "text", "text": "What is this?"}]
        self._chat = [{"role": "user", "content": parts}]
        inputs = processor.apply_chat_template(
            self._chat,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        self._ids = inputs["input_ids"][0]
        self._expected = model(**inputs, use_cache=False, logits_to_keep=4).logits[0]
        if hasattr(model.base_model, "rope_deltas"):  # It would shift the next call's positions.
            model.base_model.rope_deltas = None
        self.images, self.both_ways = _runtime.Images(), _BOTH_WAYS[0]
        self.images.token = model.config.image_token_id
        self.tower = tower.Tower(model, self._size_shapes)

    def asset(self) -> str:
        return json.dumps(self._settings)

    def _inputs(self, example: int) -> dict[str, Tensor]:
        arrays = inputs_of(self._arrays[example], self._settings)
        return {name: torch.from_numpy(x) for name, x in arrays.items()}

    def example(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Inputs for the tower's export, and the axes whose sizes differ between images."""
        every = [self._inputs(i) for i in range(len(_EXAMPLES))]
        shapes = {name: zip(*(x[name].shape for x in every), strict=True) for name in every[0]}
        return every[-1], {
            name: {axis: Dim.DYNAMIC for axis, sizes in enumerate(axes) if len(set(sizes)) > 1}
            for name, axes in shapes.items()
        }

    def step_options(self) -> dict[str, Any]:
        return {"has_axes": self._settings["has_axes"], "both_ways": self.both_ways}

    def check_in_pytorch(self, model: Any) -> None:
        """Also finds the width of the features, and where attention goes both ways."""
        rows, ids = self.tower(self._inputs(0)), self._ids
        self.images.width = rows.shape[1]
        image = _runtime.Image(rows.numpy(), columns_of(self._arrays[0], self._settings, len(rows)))
        layout = torch.tensor(_runtime.layout_of(self.images, ids.tolist(), [image]))
        features = torch.zeros(len(ids), rows.shape[1]).masked_scatter(layout[:, :1] > 0, rows)
        count, keep = torch.tensor([len(ids)]), torch.arange(len(ids))[-len(self._expected) :]
        given = {
            "lengths": count.expand(len(ids)),
            "span": ids,
            "features": features,
            "layout": layout,
        }
        for self.both_ways in _BOTH_WAYS:
            step = Step(model, ReferenceCache("float32"), **self.step_options())
            if agree(step(ids, count * 0, count, keep, None, **given), self._expected):
                self.images.both_ways = bool(self.both_ways)
                return
        raise UnsupportedError("it gives other logits for an image on the cache than by itself")

    def check_compiled(self, model: Model, is_exact: bool) -> None:
        llm = LLM(model)
        options = {"logprobs": self._expected.shape[-1], "num_beams": 1}
        (made,) = llm.generate(self._chat, 1, **options).logprobs
        ours = torch.tensor(sorted(made.likeliest))[:, 1] + self._expected[-1].logsumexp(0)
        if is_exact and not agree(ours, self._expected[-1]):
            raise UnsupportedError("its compiled logits for an image differ from transformers'")


def _files_of(processor: Any) -> dict[str, str]:
    """Its settings. The tokenizer and the template are assets of their own."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return {x.name: x.read_text(encoding="utf-8") for x in Path(folder).glob("*config.json")}
