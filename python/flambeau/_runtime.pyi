from os import PathLike
from typing import Any

class Model:
    structure: str
    inputs: list[str]
    outputs: list[str]
    kernels: list[str]
    has_state: bool
    @staticmethod
    def load(path: str | PathLike[str], threads: int, /) -> Model: ...
    def save(self, path: str | PathLike[str], /) -> None: ...

class Session:
    def __init__(self, model: Model, /) -> None: ...
    def run(self, arrays: list[Any], as_numpy: bool, /) -> list[Any]: ...
    def reset(self) -> None: ...
