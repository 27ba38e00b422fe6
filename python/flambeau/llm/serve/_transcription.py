"""/v1/audio/transcriptions and /v1/audio/translations."""

from __future__ import annotations

import asyncio
import html
import threading
import zlib
from collections.abc import AsyncGenerator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import PlainTextResponse, Response

from flambeau import _runtime
from flambeau.llm._speech import SAMPLE_RATE, Segment, Transcriber, samples_of
from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._exchange import Exchange
from flambeau.llm.serve._fields import Addressed

# A recording takes much memory, so few are decoded at once, and few may wait.
_AT_ONCE, _MOST_RECORDINGS = 4, 32


class _Form(Addressed):
    model_config = ConfigDict(strict=False)  # A form has only text.

    file: bytes
    language: str | None = None
    prompt: Annotated[str, Field(max_length=10_000)] | None = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=0)] = 0
    timestamp_granularities: Literal["segment"] = "segment"
    stream: Literal["false", "False"] = "false"


class Transcription:
    def __init__(self) -> None:
        self._threads, self._recordings = ThreadPoolExecutor(_AT_ONCE, "flambeau-speech"), 0

    async def transcribe(self, exchange: Exchange) -> None:
        await self._serve(exchange, "transcribe")

    async def translate(self, exchange: Exchange) -> None:
        await self._serve(exchange, "translate")

    async def _serve(self, exchange: Exchange, task: str) -> None:
        form, service, has_left = await _form_of(exchange), exchange.service, threading.Event()
        whisper = service.model_for(form.model, "transcribe").llm.transcriber

        def watch() -> None:
            if has_left.is_set():
                raise CancelledError

        def work() -> Response:
            samples = samples_of(form.file, service.settings.max_audio_seconds)
            is_timed = form.response_format not in ("json", "text")
            made = whisper(samples, form.language, task, is_timed, form.prompt, watch=watch)
            head = {
                "task": task,
                "language": whisper.language_of(made),
                "duration": len(samples) / SAMPLE_RATE,
            }
            return _response(form.response_format, whisper, made, head)

        if self._recordings == _MOST_RECORDINGS:
            raise ApiError(
                429, f"the server holds {_MOST_RECORDINGS} recordings at most", "queue_full"
            )
        self._recordings += 1
        try:
            with service.admit():
                response = await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._recordings -= 1
            has_left.set()
        await exchange.respond(response)


async def _form_of(exchange: Exchange) -> _Form:
    async def data() -> AsyncGenerator[bytes]:
        yield bytes(exchange.data)
        exchange.data.clear()

    if (
        not exchange.request.headers.get("content-type", "")
        .lower()
        .startswith("multipart/form-data")
    ):
        raise ApiError(400, "expected multipart/form-data, with the audio as its file")
    try:
        parts = await MultiPartParser(
            exchange.request.headers, data(), max_files=1, max_fields=32
        ).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"cannot read the form: {error}") from None
    try:
        # A field may come twice, as both granularities do. Each value must be acceptable.
        fields = [
            (k.removesuffix("[]"), await x.read() if isinstance(x, UploadFile) else x)
            for k, x in parts.multi_items()
        ]
    finally:
        await parts.close()
    _Form.model_validate(dict(reversed(fields)))
    form = _Form.model_validate(dict(fields))
    form.refuse_unknown_fields()
    return form


def _response(
    kind: str, whisper: Transcriber, made: _runtime.Transcript, head: dict[str, Any]
) -> Response:
    text, segments = whisper.text_of(made.tokens).strip(), whisper.segments_of(made)
    if kind == "json":
        return json_response({"text": text})
    if kind == "verbose_json":
        described = [
            {"id": i, "seek": 0, **x._asdict(), "tokens": own.tokens, "temperature": 0.0}
            | {"avg_logprob": own.mean_logprob, "no_speech_prob": own.no_speech_probability}
            | {"compression_ratio": len(x.text.encode()) / len(zlib.compress(x.text.encode()))}
            for i, (x, own) in enumerate(zip(segments, made.segments, strict=True))
        ]
        return json_response({**head, "text": text, "segments": described})
    if kind == "vtt":
        return Response(
            "WEBVTT\n\n" + "".join(_cue(x, ".") for x in segments), media_type="text/vtt"
        )
    numbered = (f"{i}\n{_cue(x, ',')}" for i, x in enumerate(segments, 1))
    return PlainTextResponse("".join(numbered) if kind == "srt" else f"{text}\n")


def _cue(segment: Segment, point: str) -> str:
    """The point is "." in WebVTT, whose text is markup, and "," in SubRip."""

    def stamp(seconds: float) -> str:
        minutes, thousandths = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{thousandths / 1000:06.3f}".replace(
            ".", point
        )

    line = " ".join(segment.text.split())
    line = html.escape(line, quote=False) if point == "." else line.replace("-->", "->")
    return f"{stamp(segment.start)} --> {stamp(segment.end)}\n{line}\n\n"
