"""Converts an ordinary transformers model to an artifact that uses the paged KV cache.

The model is not rewritten: its attention and its recurrences are replaced by name. This package is the
only part of `flambeau.llm` that needs torch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from flambeau import _api, _compiler, _export, nn
from flambeau._build import Settings, options
from flambeau._errors import UnsupportedError
from flambeau._runtime import Generation, Rotary
from flambeau.llm._convert import speech, weights
from flambeau.llm._convert.caches import Lowering
from flambeau.llm._convert.calibration import calibration_tokens
from flambeau.llm._convert.check import Check
from flambeau.llm._convert.checkpoint import first_line, library, load
from flambeau.llm._convert.methods import Encode, Step
from flambeau.llm._convert.passes import running
from flambeau.llm._convert.quantised import stored
from flambeau.llm._convert.scratch import Scratch
from flambeau.llm._convert.settings import generation_of, sampling_asset
from flambeau.llm._convert.switch import switch_to_cache
from flambeau.llm._hub import Checkpoint


@torch.no_grad()
def convert(
    checkpoint: Checkpoint,
    dtype: str | None,
    page_dtype: str,
    settings: Settings,
    calibration: Sequence[Any] | None,
    path: Path,
) -> None:
    """`calibration` has the texts to calibrate on. If it is empty, the model writes its own."""
    with _quiet():
        model, assets = load(checkpoint, dtype, Scratch(path.parent))
        generation, routers = generation_of(model), _watch_routers(model)
        assets["sampling.json"] = sampling_asset(model)
        with _refusing(model):
            if model.config.model_type == "whisper":
                assets["speech.json"] = speech.speech_asset(model)
            folder = checkpoint.base or checkpoint.folder
            methods, check = _methods_of(model, folder, generation, page_dtype)
    if settings.quantize:
        settings = dataclasses.replace(settings, keep=[*settings.patterns, *sorted(routers)])
    tokens = None if calibration is None else calibration_tokens(calibration, assets, generation)
    _compiler.write_language_model(
        methods, options(settings), generation, assets, path, tokens, settings.threads or 0
    )
    has_codes = any(isinstance(module, stored.StoredParts) for module in model.modules())
    rounds = settings.quantize or has_codes or settings.precision != "highest"
    if not rounds or not settings.target.startswith(
        ("cuda", "opencl")
    ):  # A GPU's rounding depends on the batch.
        compiled = _api.load(path, settings.threads, verify=False, mmap=True)
        with _refusing(model):
            check.compiled(compiled, is_exact=not rounds and page_dtype == "float32")


@contextlib.contextmanager
def _refusing(model: Any) -> Iterator[None]:
    """Turns a failure into a refusal, which names the layer that was running."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The model's own code runs, and may raise anything.
        names = {id(module): name for name, module in model.named_modules()}
        callers = (
            frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        where = [f"in {name}, " for caller in callers if (name := names.get(id(caller)))]
        raise UnsupportedError(
            f"cannot put {type(model).__name__} on the paged cache: {''.join(where[-1:])}{first_line(error)}"
        ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What transformers would warn of is either harmless here, or becomes an error of ours."""
    level = library.logging.get_verbosity()
    library.logging.disable_progress_bar()
    library.logging.set_verbosity_error()
    try:
        yield
    finally:
        library.logging.set_verbosity(level)


def _watch_routers(model: Any) -> set[str]:
    """Returns a set that collects the name of each MoE router as it runs.

    Routers are not quantised: they are small, and rounding would change the experts that they
    choose.
    """
    names: set[str] = set()
    for path, module in model.named_modules():
        for name in ("gate", "router") if hasattr(module, "experts") else ():
            if isinstance(router := getattr(module, name, None), torch.nn.Module):
                router.register_forward_pre_hook(lambda *_, full=f"{path}.{name}": names.add(full))
    return names


def _methods_of(
    model: Any, folder: Path, generation: Generation, page_dtype: str
) -> tuple[list[_compiler.Module], Check]:
    others, source = [], None
    if model.config.model_type == "whisper":
        spectrogram = speech.Spectrogram(folder, model)
        generation.speech = speech.settings_of(model, spectrogram)
        samples = spectrogram.example()
        source = spectrogram(samples)
        others.append(_imported("spectrogram", spectrogram, {"samples": samples}, None, {}))
    elif model.config.is_encoder_decoder:
        source = torch.arange(3, 12)
    check = Check(model, source, generation)
    generation.vocabulary = check.vocabulary
    groups, biases = switch_to_cache(model, source, generation, page_dtype, check)
    for group, layers in groups.items():
        generation.add_cache_group(layers, *group)
    weights.unwrap(model)

    def over_cache(name: str, module: Any, examples: dict[str, Tensor], dynamic: Any) -> Any:
        shapes = {key: {0: Dim.DYNAMIC} if key in dynamic else None for key in [*examples, "cache"]}
        operators = {**Lowering(groups).operators(), **stored.OPERATORS}
        method = _imported(name, module, {**examples, "cache": torch.tensor(0)}, shapes, operators)
        method.declare_object("cache", nn.PagedCache.type_name)
        return method

    cache, sizes = torch.ops.flambeau, {"ids": 7, "sequences": 2, "counts": 2, "keep": 3}
    if generation.rotary != Rotary.FIXED:
        sizes["lengths"] = sizes["ids"]
    if running.get().has_indexer:
        sizes["span"] = 11
    if source is not None:
        sizes["sources"] = sizes["sequences"]
        examples = {"source": source, "sequences": torch.zeros(1, dtype=torch.int64)}
        dynamic = [] if generation.speech else ["source"]
        others.insert(0, over_cache("encode", Encode(model, cache), examples, dynamic))
    examples = {key: torch.zeros(size, dtype=torch.int64) for key, size in sizes.items()}
    return [over_cache("main", Step(model, cache, biases), examples, sizes), *others], check


def _imported(
    name: str, module: Any, examples: dict[str, Tensor], dynamic: Any, operators: Any
) -> _compiler.Module:
    program = _export.exported(module, (), examples, dynamic)
    _name_as_transformers_does(program)
    method = _export.import_program(program, operators, [])
    method.name = name
    return method


def _name_as_transformers_does(program: torch.export.ExportedProgram) -> None:
    """Our methods hold the model as `model`, which is no part of the names that `keep` takes."""
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta["nn_module_stack"] = {
                key: (path.removeprefix("model."), kind)
                for key, (path, kind) in node.meta.get("nn_module_stack", {}).items()
            }
