"""A vision tower as the method `image`, for one image of any size.

transformers gives a tower its image's sizes in a tensor, and reads them back as Python numbers,
which an export would fix. Here they come from an input's shape, and stay symbolic.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree
from transformers import masking_utils

from flambeau.llm._convert.passes import Pass, replace_functions, running
from flambeau.llm._convert.weights import call_in_float32

_NAME = "flambeau_tower"


class Sizes(np.ndarray[Any, Any]):
    """An array of symbolic integers. Where a tower needs more of it, it becomes a tensor."""

    device: Any = "cpu"

    @staticmethod
    def of(numbers: Any, shape: Any) -> Any:
        sizes = np.empty(len(numbers), object)
        for i, number in enumerate(numbers):
            sizes[i] = number
        return sizes.reshape(shape).view(Sizes)

    def prod(self, dim: int = -1) -> Any:  # type: ignore[override]
        return np.multiply.reduce(self, dim)

    def to(self, *_: Any, **__: Any) -> Sizes:
        return self

    def as_tensor(self) -> Tensor:
        numbers = [torch.full((), x, dtype=torch.int64) for x in self.flat]
        return torch.stack(numbers).reshape(self.shape)

    def __getitem__(self, index: Any) -> Any:
        has_tensor = any(isinstance(x, Tensor) for x in pytree.tree_leaves(index))
        return self.as_tensor()[index] if has_tensor else super().__getitem__(index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _unfold(x: Tensor, side: int) -> Tensor:
    """`unfold` into squares that do not overlap. PyTorch's would assume more than one along each
    side."""
    columns, within = x.shape[3] // side, torch.arange(side**2)[:, None]
    squares = torch.arange(x.shape[2] // side * columns)
    rows, across = (
        squares // columns * side + within // side,
        squares % columns * side + within % side,
    )
    return x[:, :, rows, across].flatten(1, 2)


class _KeepSizes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.as_tensor and isinstance(args[0], Sizes):
            return args[0]
        kwargs = kwargs or {}
        side = args[1] if function is functional.unfold else None
        if isinstance(side, int) and kwargs == {"dilation": 1, "padding": 0, "stride": side}:
            return _unfold(args[0], side)
        return function(*args, **kwargs)


def features_in(outputs: Any) -> Tensor:
    """A row for each token: its embedding, and then what is added after each of the first
    layers."""
    parts = outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())
    joined = (x if isinstance(x, Tensor) else torch.cat(list(x)) for x in parts)
    return torch.cat([x.flatten(0, -2) for x in joined], -1)


class _Features(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **arguments: Any) -> Tensor:
        return features_in(self.model.base_model.get_image_features(**arguments, return_dict=True))


class Tower(torch.nn.Module):
    def __init__(self, model: Any, size_shapes: dict[str, tuple[int, ...]]) -> None:
        """`size_shapes` has the shape of each of the processor's arrays that holds sizes."""
        super().__init__()
        self.model, self._size_shapes = _Features(model), size_shapes
        self.parts: set[str] = set()
        """The names of the model's outermost modules that it has run."""

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        sizes = {name: Sizes.of(inputs[name].shape, x) for name, x in self._size_shapes.items()}
        running.set(Pass(None, torch.zeros(0)))
        with _KeepSizes(), contextlib.ExitStack() as hooks:
            base = self.model.model.base_model
            for name, part in self.model.model.named_modules():
                if part in base.children():
                    hooks.enter_context(
                        part.register_forward_pre_hook(lambda *_, x=name: self.parts.add(x))
                    )
            return call_in_float32(self.model, **inputs | sizes)


def switch_on(model: Any) -> None:
    """Call it after attention.switch_on, which has switched the tower too."""
    text = model.config.get_text_config()
    for module in model.modules():
        config = getattr(module, "config", text)
        if isinstance(config, transformers.PreTrainedConfig) and all(
            config is not x for x in (text, model.config)
        ):
            config._attn_implementation_internal = _NAME
    replace_functions(model, _REPLACEMENTS)


class _Windows(NamedTuple):
    """Stands for the ends of an image's windows, whose number depends on the image's size."""

    of_patches: Tensor


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    cu_seq_lens_q: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if isinstance(cu_seq_lens_q, _Windows):
        attention_mask = cu_seq_lens_q.of_patches[:, None] == cu_seq_lens_q.of_patches
    result = functional.scaled_dot_product_attention(
        query, key, value, attention_mask, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
    )
    return result.transpose(1, 2), None


def _make_mask(attention_mask: Tensor | None = None, **others: Any) -> Any:
    if others["mask_function"] is masking_utils.bidirectional_mask_function:
        return None if attention_mask is None else attention_mask[:, None, None]
    others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(attention_mask=attention_mask, **others)


# The rest replaces the functions of transformers' vision_utils. A grid's patches are in row-major
# order of the squares that will be merged, and then within each square.
def _position_ids(
    grid_thw: Any, spatial_merge_size: int, include_temporal: bool = False, **_: Any
) -> Tensor:
    ((_frames, height, width),), side = grid_thw, spatial_merge_size
    patches = torch.arange(height * width)
    squares, within = patches // side**2, patches % side**2
    rows = squares // (width // side) * side + within // side
    columns = squares % (width // side) * side + within % side
    return torch.stack([rows * 0] * include_temporal + [rows, columns], -1)


def _interpolation(
    grid_thw: Any,
    num_grid_per_side: int,
    mode: str = "bilinear",
    align_corners: bool = False,
    spatial_merge_size: int = 1,
    padding: str = "border",
    **_: Any,
) -> tuple[Tensor, Tensor]:
    from transformers.vision_utils import _interpolation_axis_taps_weights as taps_of

    places, side = _position_ids(grid_thw, spatial_merge_size).unbind(-1), num_grid_per_side
    (rows, down), (columns, across) = (
        taps_of(x, x * 0 + size, side, mode, align_corners, padding)
        for x, size in zip(places, grid_thw[0, 1:], strict=True)
    )
    taps = rows[:, :, None] * side + columns[:, None]
    return taps.flatten(1), (down[:, :, None] * across[:, None]).flatten(1)


def _window_index(
    grid_thw: Any, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any
) -> tuple[Tensor, _Windows]:
    """The order that puts each window's squares together, and then each patch's window."""
    running.get().has_windows = True
    squares = _position_ids(grid_thw, spatial_merge_size) // spatial_merge_size
    places = squares // (window_size // spatial_merge_size // patch_size)
    windows, order = (places[:, 0] * grid_thw[0, 2] + places[:, 1]).sort(stable=True)
    return order[:: spatial_merge_size**2] // spatial_merge_size**2, _Windows(windows)


def _ends(grid_thw: Any, *_: Any, **__: Any) -> Any:
    return Sizes.of([0, grid_thw[0, 1] * grid_thw[0, 2]], 2)


_REPLACEMENTS: dict[str, Any] = {
    "get_vision_position_ids": _position_ids,
    "get_vision_interpolation_indices_and_weights": _interpolation,
    "get_vision_window_index": _window_index,
    "get_vision_cu_seqlens": _ends,
    "get_vision_attention_seqlens": lambda *args, **_: (_ends(*args), None),
    "get_max_seqlen": lambda *_, **__: None,
    # A tower then passes all its windows to one call of attention.
    "is_flash_attention_requested": lambda *_, **__: running.get().has_windows,
}
transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, _make_mask)
