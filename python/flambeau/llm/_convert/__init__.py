"""Converts an ordinary transformers model to an artifact that uses the paged KV cache.

The model is not rewritten: its attention and its recurrences are replaced by name. This package is
the only part of `flambeau.llm` that needs torch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from pathlib import Path
from typing import Any

import torch

from flambeau import _api, _compiler, _runtime
from flambeau._build import Settings, options
from flambeau._errors import Error, FormatError, InputError, UnsupportedError
from flambeau._model import Model
from flambeau.llm._convert import speech
from flambeau.llm._convert.architecture import encoder_class, has_images
from flambeau.llm._convert.calibration import calibration_tokens
from flambeau.llm._convert.checkpoint import load, load_processor
from flambeau.llm._convert.encoder import EncoderConversion
from flambeau.llm._convert.exports import methods_of
from flambeau.llm._convert.library import first_line, library
from flambeau.llm._convert.quantised import stored
from flambeau.llm._convert.scratch import Scratch
from flambeau.llm._convert.settings import generation_of, sampling_assets
from flambeau.llm._hub import Checkpoint


@dataclasses.dataclass(frozen=True)
class Conversion:
    checkpoint: Checkpoint
    dtype: str | None
    page_dtype: str
    settings: Settings
    calibration: Sequence[Any] | None
    """The texts to calibrate on. If it is empty, the model writes its own."""

    @torch.no_grad()
    def write(self, path: Path) -> None:
        """An encoder whose texts cannot share a step takes one at a time. A model whose images
        cannot be compiled still takes text, and keeps the reason."""
        assets = {}
        # Each attempt has its own context, or the ContextVar `running` would outlive it.
        with _quiet():
            if encoder_class(self.checkpoint):
                with contextlib.suppress(UnsupportedError):
                    return copy_context().run(self._write_encoder, path, packs=True)
                return copy_context().run(self._write_encoder, path, packs=False)
            if has_images(self.checkpoint):
                try:
                    return copy_context().run(
                        self._write, path, load_processor(self.checkpoint), {}
                    )
                except (UnsupportedError, FormatError) as error:
                    assets["images.json"] = json.dumps({"refusal": first_line(error)})
            return copy_context().run(self._write, path, None, assets)

    def _write(self, path: Path, processor: Any, other_assets: dict[str, str]) -> None:
        model, assets = load(self.checkpoint, self.dtype, Scratch(path.parent), processor)
        generation, kept, vision = generation_of(model), _watch_routers(model), None
        assets |= other_assets | sampling_assets(model)
        with _refusing(model):
            if processor is not None:
                from flambeau.llm._convert.vision import Vision

                vision = Vision(model, processor)
                assets["images.json"] = vision.asset()
            folder = self.checkpoint.model_folder
            methods, check = methods_of(model, folder, generation, self.page_dtype, vision)
            if generation.speech:
                assets["speech.json"] = speech.speech_asset(model)
        if vision and self.settings.quantize in _runtime.FOUR_BITS:  # No text could calibrate it.
            kept |= vision.tower.parts
        tokens = None
        if self.calibration is not None:
            tokens = calibration_tokens(self.calibration, assets, generation)
        _compiler.write_language_model(
            methods,
            self._options(kept),
            generation,
            assets,
            path,
            tokens,
            self.settings.threads or 0,
        )
        with _refusing(model):
            self._check(path, model, [check.compiled, *([vision.check_compiled] if vision else [])])

    def _write_encoder(self, path: Path, packs: bool) -> None:
        if self.calibration:
            raise InputError("an encoder is not calibrated; leave out the texts for calibration")
        model, assets = load(self.checkpoint, self.dtype, Scratch(path.parent))
        kept, failure = _watch_routers(model), "cannot compile {} as an encoder"
        with _refusing(model, failure):
            conversion = EncoderConversion(model, self.checkpoint.model_folder, assets)
            if packs:
                conversion.pack()
            method = conversion.method()
        assets["encoder.json"] = json.dumps(conversion.settings)
        _compiler.write_language_model([method], self._options(kept), None, assets, path, None, 0)
        with _refusing(model, failure):
            self._check(path, model, [conversion.check_compiled])

    def _options(self, kept: set[str]) -> _compiler.Options:
        """`kept` has more modules that are not to be quantised."""
        settings = self.settings
        if settings.quantize:
            settings = dataclasses.replace(settings, keep=[*settings.patterns, *sorted(kept)])
        return options(settings)

    def _check(self, path: Path, model: Any, checks: list[Callable[[Model, bool], None]]) -> None:
        """Each check gets the compiled model, and whether that should be exact."""
        settings = self.settings
        has_codes = any(isinstance(module, stored.StoredParts) for module in model.modules())
        rounds = settings.quantize or has_codes or settings.precision != "highest"
        if rounds and settings.target.startswith(("cuda", "opencl")):
            return  # A GPU's rounding depends on the batch, so nothing can be compared.
        compiled = _api.load(path, settings.threads, verify=False, mmap=True)
        for check in checks:
            check(compiled, not rounds and self.page_dtype == "float32")


@contextlib.contextmanager
def _refusing(model: Any, failure: str = "cannot put {} on the paged cache") -> Iterator[None]:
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
        cause = first_line(error)
        if not isinstance(error, Error | AttributeError):
            cause = f"its code fails there: {cause}"
        raise UnsupportedError(
            f"{failure.format(type(model).__name__)}: {''.join(where[-1:])}{cause}"
        ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What transformers would warn of is either harmless here, or becomes an error of ours."""
    level, had_bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
    library.logging.disable_progress_bar()
    library.logging.set_verbosity_error()
    try:
        yield
    finally:
        library.logging.set_verbosity(level)
        if had_bars:
            library.logging.enable_progress_bar()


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
