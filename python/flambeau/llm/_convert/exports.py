"""Exports a model's methods, and imports each as a module of graph IR."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from torch.export import Dim

from flambeau import _compiler, _export, nn
from flambeau._runtime import Generation, Rotary
from flambeau.llm._convert import speech, tower, weights
from flambeau.llm._convert.architecture import takes_speech
from flambeau.llm._convert.caches import Group, Lowering
from flambeau.llm._convert.check import Check
from flambeau.llm._convert.methods import Encode, Step
from flambeau.llm._convert.passes import running
from flambeau.llm._convert.quantised import stored
from flambeau.llm._convert.switch import switch_to_cache

if TYPE_CHECKING:
    from flambeau.llm._convert.vision import Vision


def methods_of(
    model: Any, folder: Path, generation: Generation, page_dtype: str, vision: Vision | None
) -> tuple[list[_compiler.Module], Check]:
    """Also completes `generation`."""
    others, source = [], None
    if takes_speech(model.config):
        spectrogram = speech.Spectrogram(folder, model)
        generation.speech = speech.settings_of(model, spectrogram)
        samples = spectrogram.example()
        source = spectrogram(samples)
        others.append(imported("spectrogram", spectrogram, {"samples": samples}, None, {}))
    elif model.config.is_encoder_decoder:
        source = torch.arange(3, 12)
    check = Check(model, source, generation)
    generation.vocabulary = check.vocabulary
    groups, biases = switch_to_cache(model, source, generation, page_dtype, check)
    for group, layers in groups.items():
        generation.add_cache_group(layers, *group)

    sizes = {"ids": 7, "sequences": 2, "counts": 2, "keep": 3}
    if generation.rotary != Rotary.FIXED:
        sizes["lengths"] = sizes["ids"]
    if running.get().uses_span:
        sizes["span"] = 11
    if source is not None:
        sizes["sources"] = sizes["sequences"]
    examples = {key: torch.zeros(size, dtype=torch.int64) for key, size in sizes.items()}
    if vision:
        tower.switch_on(model)
        vision.check_in_pytorch(model)
        generation.images = vision.images
        examples["features"] = torch.zeros(sizes["ids"], vision.images.width)
        examples["layout"] = torch.zeros(sizes["ids"], 4, dtype=torch.int64)

    weights.unwrap(model)
    if vision:
        inputs, axes = vision.example()
        arguments = {"inputs": inputs}, {"inputs": axes}, stored.OPERATORS
        others.append(imported("image", vision.tower, *arguments))
    if source is not None:
        given = {"source": source, "sequences": torch.zeros(1, dtype=torch.int64)}
        dynamic = [] if generation.speech else ["source"]
        others.insert(
            0, _over_cache("encode", Encode(model, torch.ops.flambeau), groups, given, dynamic)
        )
    step = Step(model, torch.ops.flambeau, biases, **(vision.step_options() if vision else {}))
    return [_over_cache("main", step, groups, examples, list(examples)), *others], check


def _over_cache(
    name: str,
    module: Any,
    groups: Mapping[Group, list[int]],
    examples: dict[str, Tensor],
    dynamic: list[str],
) -> _compiler.Module:
    shapes = {key: {0: Dim.DYNAMIC} if key in dynamic else None for key in [*examples, "cache"]}
    operators = {**Lowering(groups).operators(), **stored.OPERATORS}
    method = imported(name, module, {**examples, "cache": torch.tensor(0)}, shapes, operators)
    method.declare_object("cache", nn.PagedCache.type_name)
    return method


def imported(
    name: str, module: Any, examples: dict[str, Any], dynamic: Any, operators: Any
) -> _compiler.Module:
    program = _export.exported(module, (), examples, dynamic)
    parts = module.named_modules()
    path = next((path for path, x in parts if isinstance(x, transformers.PreTrainedModel)), "")
    _name_as_transformers_does(program, f"{path}.")
    method = _export.import_program(program, operators, [])
    method.name = name
    return method


def _name_as_transformers_does(program: torch.export.ExportedProgram, prefix: str) -> None:
    """Our methods hold the model under `prefix`, which is no part of the names that `keep`
    takes."""
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta["nn_module_stack"] = {
                key: (path.removeprefix(prefix), kind)
                for key, (path, kind) in node.meta.get("nn_module_stack", {}).items()
            }
