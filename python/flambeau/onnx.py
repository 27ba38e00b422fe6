"""Stands in for ONNX Runtime: `import flambeau.onnx as ort`. See docs/onnx.md."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from flambeau import _compiler, _runtime
from flambeau._build import Settings, build
from flambeau._disk_cache import cached_or_built
from flambeau._errors import FormatError, InputError, UnsupportedError
from flambeau._model import Model

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__version__ = "1.32.0"
"""The release of ONNX Runtime that this follows, for programs that check it."""

_CPU = "CPUExecutionProvider"
_MOST_VARIANTS = 16
# These only say how ONNX Runtime spends its time and memory.
_HARMLESS_ENTRIES = (
    *("session.intra_op", "session.inter_op", "session.dynamic_block_base", "optimization."),
    *("session.force_spinning_stop", "session.use_env_allocators", "session.disable_prepacking"),
    *("session.use_device_allocator", "memory.", "mlas."),
)


def _require_harmless(key: str, value: str) -> None:
    is_default = value == ("ONNX" if key == "session.load_model_format" else "0")
    if not key.startswith(_HARMLESS_ENTRIES) and not is_default:
        raise UnsupportedError(f"the option '{key}' is not supported")


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. No other field can change an answer."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict)
    _sizes: dict[str, int] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        _require_harmless(key, value)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The code is tuned for each input whose sizes are all given. Other sizes still run."""
        self._sizes[name] = size

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError(f"ONNX Runtime's custom operators, as in {path}, are not supported")

    def add_initializer(self, *_: object) -> NoReturn:
        raise UnsupportedError("weights cannot be replaced in a session; store them in the model")

    add_external_initializers = add_initializer


@dataclass(slots=True)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        _require_harmless(key, value)


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # Such as "tensor(float)".
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    return [_CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Flambeau logs nothing."""


set_default_logger_verbosity = set_default_logger_severity


def disable_telemetry_events() -> None:
    """Flambeau has no telemetry."""


class _NeedsShapesError(Exception):
    """The model can be compiled only once the shapes of its inputs are known."""


class InferenceSession:
    """Compiles a model, or takes it from the disk cache. Threads may share a session."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise InputError(f"expected flambeau.onnx.SessionOptions, got {type(sess_options)}")
        self._options = options = sess_options or SessionOptions()
        self._threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        self.set_providers(providers, provider_options)
        for name in ("enable_profiling", "optimized_model_filepath"):
            if getattr(options, name):
                warnings.warn(f"{name} has no effect in Flambeau", stacklevel=2)
        self._source = _Source(path_or_bytes)
        self._dtypes = {port.name: port.dtype for port in self._source.model.inputs}
        self._outputs = {port.name: i for i, port in enumerate(self._source.model.outputs)}
        self._lock = threading.Lock()
        # The first serves nearly every call. The others are for shapes that it refuses.
        self._variants: list[Model] = []
        with contextlib.suppress(_NeedsShapesError):
            self._variants.append(self._compile(self._declared_shapes(options._sizes)))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray[Any, Any]]:
        """Returns the named outputs, or all of them if none is named."""
        if unknown := [name for name in output_names or () if name not in self._outputs]:
            raise InputError(f"there is no output {unknown[0]!r}; there are {list(self._outputs)}")
        if input_feed.keys() != self._dtypes.keys():
            raise InputError(f"expected the inputs {list(self._dtypes)}, got {list(input_feed)}")
        results = self._call({name: self._array(name, input_feed[name]) for name in self._dtypes})
        return [results[self._outputs[name]] for name in output_names] if output_names else results

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._source.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._source.model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none, since the weights are compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        model = self._source.model
        return ModelMetadata(
            *(model.producer, model.graph_name, model.domain, model.description),
            *(model.graph_description, model.version, model.metadata),
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(
        self,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """As in ONNX Runtime's package for CPUs, any other provider only gets a warning."""
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        if others := [name for name in names if name != _CPU]:
            warnings.warn(f"{others} is not available; running on the CPU", stacklevel=2)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def _array(self, name: str, value: Any) -> np.ndarray[Any, Any]:
        """A list takes the input's dtype. An array must have it already."""
        try:
            return np.asarray(value, None if hasattr(value, "dtype") else self._dtypes[name])
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"input '{name}': {error}") from None

    def _call(self, feeds: dict[str, np.ndarray[Any, Any]]) -> list[Any]:
        variants = self._variants
        for variant in variants:
            try:
                return _run(variant, feeds)
            except InputError as error:
                if error._is_on_data or any(x.dtype != self._dtypes[k] for k, x in feeds.items()):
                    raise
        # The importer refuses, before anything is compiled, shapes that the model itself rules out.
        with self._lock:
            variant = self._compile({name: x.shape for name, x in feeds.items()})
        results = _run(variant, feeds)
        self._variants = [*variants[:1], variant, *variants[1 : _MOST_VARIANTS - 1]]
        return results

    def _declared_shapes(self, sizes: Mapping[str, int]) -> dict[str, Sequence[int]]:
        """Of the inputs whose named sizes `sizes` gives."""
        shapes: dict[str, Any] = {
            port.name: [sizes.get(size) if isinstance(size, str) else size for size in port.shape]
            for port in self._source.model.inputs
            if port.shape and any(size in sizes for size in port.shape)
        }
        return {name: shape for name, shape in shapes.items() if None not in shape}

    def _compile(self, shapes: Mapping[str, Sequence[int]]) -> Model:
        def compile_anew() -> Model:
            self._source.require_unchanged()
            module = self._source.model.to_module(shapes)
            if module is None:
                raise _NeedsShapesError
            return build([module], Settings(threads=self._threads), ())

        key = "onnx", self._source.checksums, shapes, _runtime.resolve_targets("host")
        return cached_or_built(key, compile_anew, self._threads)


class _Source:
    """A parsed model. Its files stay mapped, so they may be deleted or replaced."""

    def __init__(self, path_or_bytes: str | os.PathLike[str] | bytes) -> None:
        files: list[Path] = []
        self.checksums: list[object] = []
        if isinstance(path_or_bytes, bytes):
            self.model = _compiler.OnnxModel.parse(path_or_bytes)
            self.checksums = [hashlib.sha256(path_or_bytes).digest()]
        elif isinstance(path_or_bytes, str | os.PathLike):
            self.model = _compiler.OnnxModel.read(path_or_bytes)
            files = [Path(path_or_bytes).absolute(), *self.model.external_files]
        else:
            raise InputError(f"expected a path or bytes, got {type(path_or_bytes).__name__}")
        self._statuses = {file: file.stat() for file in files}
        self.checksums += map(_runtime.checksum, files)

    def require_unchanged(self) -> None:
        for file, then in self._statuses.items():
            now = file.stat() if file.exists() else then
            if os.path.samestat(then, now) and then.st_mtime_ns != now.st_mtime_ns:
                raise FormatError(f"{file} has been written to since the session was made")


def _run(model: Model, feeds: Mapping[str, Any]) -> list[Any]:
    return model._run(model._signatures["forward"], list(feeds.values()), as_numpy=True)


def _node_arg(port: _compiler.OnnxPort) -> NodeArg:
    return NodeArg(port.name, f"tensor({port.element})", port.shape or [])
