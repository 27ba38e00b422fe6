"""Decodes an audio file of any common format, through FFmpeg's libraries."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray

from flambeau._errors import InputError

# A playlist could make FFmpeg open other files or addresses, so only these are read.
_FORMATS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,au,amr,asf,mpeg,mpegts,avi"


def decode(file: IO[bytes], rate: int, most_seconds: float) -> NDArray[np.float32]:
    """Mono samples, with `rate` of them in a second."""
    pieces, count = [np.zeros(0, np.int16)], 0
    try:
        options = {"format_whitelist": _FORMATS}
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            for piece in _resampled(_frames_of(container), rate):
                pieces.append(piece.to_ndarray()[0])
                count += piece.samples
                if count > most_seconds * rate:
                    raise InputError(f"the audio is longer than {most_seconds:g} seconds")
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(
            f"the file is not audio of a common format, or is damaged: {cause}"
        ) from None
    return np.concatenate(pieces).astype(np.float32) / np.float32(2**15)


def _frames_of(container: Any) -> Iterator[av.AudioFrame]:
    """As a player does, it passes over packets that are not sound, such as a tag between two files
    that were joined, or the end of a file that was cut short."""
    if not container.streams.audio:
        raise InputError("the file has no sound")
    failure, has_sound = None, False
    for packet in container.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            frames, failure = [], error
        has_sound |= bool(frames)
        yield from frames
    if failure and not has_sound:
        raise failure


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """A file's rate and channels may change on the way."""
    for _, run in itertools.groupby(frames, lambda x: (x.format.name, x.layout.name, x.rate)):
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)
