from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from flambeau._runtime import Generation, Model, Session

Operators: TypeAlias = Mapping[str, Callable[[Builder, dict[str, Any]], list[Tensor]]]

class Options:
    def __init__(
        self,
        target: str,
        precision: str,
        tuning: str | PathLike[str] | None,
        quantize: str,
        keep: list[str],
        prefer: str,
        objects: Sequence[PathLike[str]],
        assets: Mapping[str, bytes],
    ) -> None: ...
    def note_on_growth(self, model: Model, /) -> str: ...

class Module:
    name: str
    def verify(
        self, options: Options, inputs: Callable[[], list[Any]], tolerance: float | None, /
    ) -> Difference | None: ...
    def declare_object(self, input: str, type: str, /) -> None: ...
    def fingerprint(self) -> str: ...
    def measure_quantisation(
        self, options: Options, inputs: Callable[[], list[Any]], /
    ) -> QuantisationReport: ...

class Program:
    @staticmethod
    def parse(json: str, /) -> Program: ...
    def missing_operators(self) -> list[str]: ...
    def add_weights(self, json: str, storages: dict[str, Any], /) -> None: ...
    def to_module(self, operators: Operators, /) -> Module: ...
    def verify(
        self,
        operators: Operators,
        options: Options,
        inputs: Callable[[], list[Any]],
        values: dict[str, Any],
        tolerance: float | None,
        /,
    ) -> Difference | None: ...

class QuantisationReport:
    outputs: list[tuple[str, float]]
    layers: list[tuple[str, float]]
    message: str

class Difference:
    name: str
    origin: list[str]
    is_in_converter: bool
    message: str

class OnnxPort:
    name: str
    element: str
    dtype: str
    shape: list[int | str | None] | None

class OnnxModel:
    inputs: list[OnnxPort]
    outputs: list[OnnxPort]
    graph_name: str
    graph_description: str
    producer: str
    domain: str
    description: str
    version: int
    metadata: dict[str, str]
    external_files: list[Path]
    @staticmethod
    def read(path: str | PathLike[str], /) -> OnnxModel: ...
    @staticmethod
    def parse(data: bytes, /) -> OnnxModel: ...
    def to_module(self, examples: Mapping[str, Sequence[int]], /) -> Module | None:
        """None if it needs examples, and has none."""

def is_onnx_model(path: Any, /) -> bool: ...
def read_module(path: str | PathLike[str], examples: Mapping[str, Sequence[int]], /) -> Module: ...
def require_method_name(name: str, /) -> None: ...
def as_methods(programs: list[tuple[str, Module]], /) -> list[Module]: ...
def compile(methods: list[Module], options: Options, threads: int, /) -> Model: ...
def compile_measured(
    methods: list[Module],
    options: Options,
    threads: int,
    max_error: float | None,
    read: Callable[[Model], list[tuple[int, list[Any]]]],
    warn: Callable[[str], None],
    /,
) -> Model: ...
def write_language_model(
    methods: list[Module],
    options: Options,
    generation: Generation | None,
    assets: dict[str, str],
    path: PathLike[str],
    calibration: tuple[list[list[int]], list[int]] | None,
    threads: int,
    /,
) -> None: ...
def compile_with_late_weights(
    module: Module, weights: dict[str, bool], options: Options, threads: int, /
) -> Model: ...
def looks_learned(weight: Any, /) -> bool: ...
def is_supported(op: str, /) -> bool: ...

class Expr:
    value: bool | int | float | None
    dtype: str
    is_float: bool
    is_index: bool
    def __init__(self, value: bool | int | float, /) -> None: ...
    def cast(self, dtype: str, /) -> Expr: ...

def symbol(name: str, least: int, most: int | None, /) -> Expr: ...
def apply(name: str, args: list[Expr], /) -> Expr: ...
def counter(extent: Expr, /) -> Expr: ...
def reduce(combiner: str, counters: list[Expr], body: Expr, /) -> Expr: ...

class DType:
    def __init__(self, name: str, /) -> None: ...

class TensorType:
    def __init__(self, dtype: str, shape: list[Expr], /) -> None: ...

class Tensor:
    shape: list[Expr]
    dtype: str
    def read(self, index: list[Expr], fallback: Expr | None, /) -> Expr: ...

class Constant:
    shape: list[int]
    dtype: str
    def __init__(self, name: str, type: TensorType, bytes: Any, /) -> None: ...

def read_safetensors(path: str | PathLike[str], /) -> dict[str, Constant]: ...
def levels_of(codes: str, /) -> list[int]: ...

class Builder:
    def convert(self, name: str, args: dict[str, Any], /) -> list[Tensor]: ...
    def compute(self, counters: list[Expr], element: Expr, dtype: str, /) -> Tensor: ...
    def item(self, scalar: Tensor, /) -> Expr: ...
    def assume(self, condition: Expr, message: str, /) -> None: ...
    def locate(self, op: str, module: str, location: str, /) -> None: ...
    def ragged_attention(self, operands: list[Tensor], scale: float, causal: bool, /) -> Tensor: ...
    def print(self, text: str, shown: list[Tensor], /) -> None: ...
    def dequantise(
        self,
        parts: list[Tensor],
        codes: str,
        bias: int,
        depth: int,
        block: int,
        super_block: int,
        has_zeros: bool,
        is_reordered: bool,
        /,
    ) -> Tensor: ...
    def call(
        self, name: str, operands: list[Tensor], results: list[TensorType], objects: list[str], /
    ) -> list[Tensor]: ...

class CacheStep:
    positions: Tensor
    def __init__(
        self, builder: Builder, cache: Tensor, sequences: Tensor, counts: Tensor, tokens: Expr, /
    ) -> None: ...
    def append(
        self,
        builder: Builder,
        layer: int,
        tables: list[Tensor],
        key: Tensor,
        value: Tensor,
        window: int,
        dtype: str,
        /,
    ) -> Tensor: ...
    def attend(
        self,
        builder: Builder,
        operands: list[Tensor],
        ahead: list[Tensor],
        scale: float,
        window: int,
        softcap: float,
        causal: bool,
        has_bias: bool,
        has_sinks: bool,
        chunked: bool,
        /,
    ) -> Tensor: ...
    @staticmethod
    def products(builder: Builder, operands: list[Tensor], length: Expr, /) -> Tensor: ...
    @staticmethod
    def top_k(builder: Builder, rows: Tensor, padding: Tensor, count: int, /) -> Tensor: ...
    def history(
        self, builder: Builder, layer: int, tables: list[Tensor], x: Tensor, count: int, /
    ) -> Tensor: ...
    def recur(
        self, builder: Builder, layer: int, tables: list[Tensor], operands: list[Tensor], /
    ) -> Tensor: ...
    def state_tables(self, builder: Builder, group: int, /) -> list[Tensor]: ...
    def own_tables(self, builder: Builder, group: int, /) -> list[Tensor]: ...
    def tables_of_sources(self, builder: Builder, sources: Tensor, /) -> list[Tensor]: ...

class Method:
    builder: Builder
    def __init__(self, name: str, /) -> None: ...
    def input(self, name: str, type: TensorType, object: str, /) -> Tensor: ...
    def weight(self, stored: Constant, dtype: str, /) -> Tensor: ...
    def state(self, initial: Constant, /) -> Tensor: ...
    def finish(
        self, outputs: list[Tensor], objects: list[str], states: list[Tensor], structure: str, /
    ) -> Module: ...

class IdealCores:
    seconds_in_launches: float
    def __init__(self, session: Session, /) -> None: ...
    def serial_and_parallel_seconds(self) -> list[float]: ...
