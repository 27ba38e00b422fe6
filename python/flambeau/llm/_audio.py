"""Decodes an audio file of any common format, through FFmpeg's libraries."""

from __future__ import annotations

from typing import IO

import av
import numpy as np
from numpy.typing import NDArray

from flambeau._errors import InputError

# A playlist could make FFmpeg open other files or addresses, so only these are read.
_FORMATS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,au,amr,asf,mpeg,mpegts,avi"


def decode(file: IO[bytes], rate: int, most_seconds: float) -> NDArray[np.float32]:
    """Mono samples, with `rate` of them in a second."""
    resampler, pieces, count = av.AudioResampler("s16", "mono", rate), [np.zeros(0, np.int16)], 0
    try:
        with av.open(file, "r", container_options={"format_whitelist": _FORMATS}) as container:
            if not container.streams.audio:
                raise InputError("the file has no sound")
            for frame in container.decode(audio=0):
                for piece in resampler.resample(frame):
                    pieces.append(piece.to_ndarray()[0])
                    count += piece.samples
                if count > most_seconds * rate:
                    raise InputError(f"the audio is longer than {most_seconds:g} seconds")
            pieces += [piece.to_ndarray()[0] for piece in resampler.resample(None)]
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(
            f"the file is not audio of a common format, or is damaged: {cause}"
        ) from None
    return np.concatenate(pieces).astype(np.float32) / np.float32(2**15)
