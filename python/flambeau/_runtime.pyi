from collections.abc import Callable, Sequence
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
QUANTISATIONS: list[str]
FOUR_BITS: list[str]

class Function:
    name: str
    structure: str
    inputs: list[str]
    outputs: list[str]
    written: list[bool]
    draws: bool

class Model:
    functions: list[Function]
    kernels: list[str]
    target: str
    device: str
    has_state: bool
    @staticmethod
    def load(path: str | PathLike[str], threads: int, verify: bool, mmap: bool, /) -> Model: ...
    @staticmethod
    def from_bytes(data: bytes, threads: int, /) -> Model: ...
    def asset(self, name: str, /) -> bytes | None: ...
    def to_bytes(self) -> bytes: ...
    def save(self, path: str | PathLike[str], /) -> None: ...

class Session:
    draws: int
    def __init__(self, model: Model, /) -> None: ...
    def run(self, function: int, arrays: list[Any], as_numpy: bool, /) -> list[Any]: ...
    def set_stream(self, stream: int, /) -> None: ...
    def reset(self) -> None: ...
    def set_random(self, seed: int | None, draws: int, /) -> None: ...
    def state(self) -> list[bytes]: ...
    def set_state(self, state: list[bytes], /) -> None: ...

class Object:
    type: str
    address: int

class Rotary(Enum):
    FIXED = 0
    DYNAMIC = 1
    LONG = 2
    LONG_FROM_START = 3

class Speech:
    frame_samples: int
    hop: int
    frames: int
    languages: list[int]
    transcribe: int
    translate: int
    no_timestamps: int
    suppressed: list[int]
    suppressed_at_start: list[int]
    first_timestamps: int

class EarlyStopping(Enum):
    HEURISTIC = 0
    AT_ONCE = 1
    NEVER = 2

class Decoding:
    repetition_penalty: float
    num_beams: int
    forced_bos_token_id: list[int]

class Images:
    token: int
    width: int
    both_ways: bool

class Image:
    def __init__(self, features: Any, columns: int, /) -> None: ...

class Generation:
    images: Images | None
    vocabulary: int
    positions: int
    context: int
    stop_tokens: list[int]
    rotary: Rotary
    rotary_length: int
    start_tokens: list[int]
    source_positions: int
    speech: Speech | None
    def add_cache_group(
        self,
        layers: list[int],
        kv_heads: int,
        head_dim: int,
        window: int,
        dtype: str,
        state_elements: int,
        /,
    ) -> None: ...
    def set_decoding(self, decoding: Decoding, /) -> None: ...
    @staticmethod
    def of(model: Model, /) -> Generation | None: ...

class RequestOptions:
    max_new_tokens: int
    logit_bias: dict[int, float]
    seed: int | None
    logprobs: int | None
    prompt_logprobs: bool
    stop_tokens: list[int] | None
    caller: int
    cache_salt: str
    decoding: Decoding

class Token:
    id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]

class Request:
    has_output: bool
    has_finished: bool
    def take_prompt_tokens(self) -> list[Token]: ...
    def take(self, most: int, /) -> tuple[list[Token], str | None, int]: ...

class Segment:
    start: float
    end: float
    tokens: list[int]
    mean_logprob: float
    no_speech_probability: float

class Transcript:
    tokens: list[int]
    segments: list[Segment]
    language: int | None

class EncoderRequest:
    has_finished: bool
    def cancel(self) -> None: ...
    def rows(self) -> NDArray[np.float32]: ...

class Encoder:
    def __init__(self, model: Model, packs: bool, /) -> None: ...
    def submit(self, texts: Sequence[tuple[Any, ...]], /) -> EncoderRequest: ...
    def step(self) -> bool: ...
    def statistics(self) -> dict[str, int]: ...

class Decoder:
    session: Session
    def __init__(self, model: Model, /) -> None: ...
    def new_cache(self, pages: int, sequences: int, /) -> Object: ...
    def encode(
        self, cache: Object, sequence: int, tokens: list[int], spectrogram: list[float], /
    ) -> None: ...
    def step(self, cache: Object, rows: list[tuple[int, list[int], int, int, int]], /) -> Any: ...

class Engine:
    def __init__(self, model: Model, cache_bytes: int, /) -> None: ...
    def submit(
        self,
        prompt: list[int],
        options: RequestOptions,
        choice: int,
        mask: Callable[[int | None], bytes] | None,
        images: list[Image],
        /,
    ) -> Request: ...
    def default_options(self) -> RequestOptions: ...
    def room_after(self, prompt_tokens: int, /) -> int: ...
    def step(self) -> bool: ...
    def cancel(self, request: Request, /) -> None: ...
    def statistics(self) -> dict[str, int]: ...
    def transcribe(
        self,
        samples: Any,
        language: int | None,
        task: str,
        max_new_tokens: int | None,
        timestamps: bool,
        prompt: list[int],
        watch: Callable[[], None],
        /,
    ) -> Transcript: ...

def layout_of(model: Images, prompt: list[int], images: list[Image], /) -> list[list[int]]: ...
def library_path() -> Path: ...
def checksum(path: str | PathLike[str], /) -> int: ...
def resolve_targets(list: str, /) -> list[str]: ...
def suits_host(list: str, /) -> bool: ...
def cache_create(
    layers: int, heads: int, width: int, pages: int, window: int, dtype: str, /
) -> Object: ...
def cache_add(cache: Object, /) -> int: ...
def cache_fork(cache: Object, sequence: int, /) -> int: ...
def cache_remove(cache: Object, sequence: int, /) -> None: ...
def cache_roll_back(cache: Object, sequence: int, tokens: int, /) -> None: ...
def cache_length(cache: Object, sequence: int, /) -> int: ...
def cache_free_pages(cache: Object, /) -> int: ...
