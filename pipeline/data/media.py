"""Users' sounds, as models take them."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError, summary


def read_audio(path: Path | io.BytesIO, rate: int) -> NDArray[np.float32]:
    """In fp32, as the mean of its channels, with `rate` values a second."""
    import av

    remedy = "Save it as WAV, FLAC or MP3."
    resampler = av.AudioResampler("fltp", rate=rate)
    try:
        with path.open("rb") if isinstance(path, Path) else path as file, av.open(file) as container:
            frames = [*container.decode(audio=0), None] if isinstance(container, av.container.InputContainer) else []
            pieces = [piece.to_ndarray().mean(0) for frame in frames for piece in resampler.resample(frame)]
    except (OSError, ValueError, IndexError, av.FFmpegError) as error:
        raise InputError(f"{path} is no sound that can be read: {summary(error)}", remedy) from error
    if not pieces:
        raise InputError(f"{path} holds no sound.", remedy)
    return np.concatenate(pieces)
