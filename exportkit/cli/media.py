"""The picture and sound files that a command is given."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from exportkit.errors import InputError, brief
from exportkit.system.extras import require_extra

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image
    from soundfile import SoundFile

# libsndfile reads a cut WAV, AIFF or Ogg file as a shorter one, and says so only in its log.
_CUT_SAMPLES = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_CUT_PAGE = "Last page lacks an end-of-stream bit.\nOgg: Junk after the last page."
_UNKNOWN_SIZE = 0x7F000000  # a program that writes to a pipe puts at least this in the header


def _opened(path: str | Path, kind: str) -> BinaryIO:
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except FileNotFoundError as error:
        raise InputError(f"There is no {kind} file at {path}. Give the path of a file on this machine.") from error
    except OSError as error:
        raise InputError(f"Can't open {path}: {error.strerror}. Give the path of a readable {kind} file.") from error
    if not file.peek(1):
        file.close()
        raise InputError(f"The {kind} file {path} is empty. Copy or download it again.")
    return file


def read_picture(path: str | Path) -> Image:
    """A picture in RGB, turned upright as its EXIF data says. What is transparent is white, as in processors."""
    require_extra("image")
    from PIL import Image, ImageOps

    with _opened(path, "picture") as file:
        try:
            picture = ImageOps.exif_transpose(Image.open(file))
            if picture.mode in ("I", "F"):
                raise InputError(f"The picture {path} has 32 bits, and no known range. Convert it to PNG or JPEG.")
            if picture.mode.startswith("I;16"):  # which Pillow would clip to white
                picture = picture.convert("I").point(lambda value: value / 256)
            if picture.has_transparency_data:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            return picture.convert("RGB")
        except Image.UnidentifiedImageError as error:
            raise InputError(f"{path} is not a picture that Pillow can read. Convert it to PNG or JPEG.") from error
        except Image.DecompressionBombError as error:
            raise InputError(f"The picture {path} has too many pixels. Scale it down.") from error
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"The picture {path} is damaged: {brief(error)}. Copy or download it again.") from error


def _is_cut(sound: SoundFile, samples_read: int) -> bool:
    log = sound.extra_info
    if _CUT_PAGE in log or any(int(held) < int(said) < _UNKNOWN_SIZE for said, held in _CUT_SAMPLES.findall(log)):
        return True
    return samples_read < 0.9 * sound.frames  # the length of an MP3 file may be an estimate


def read_sound(path: str | Path, sampling_rate: int) -> np.ndarray:
    """A sound as float32 samples, with its channels averaged. It has to be at `sampling_rate` already."""
    require_extra("audio")
    import numpy as np
    import soundfile

    convert = f"`ffmpeg -i {shlex.quote(str(path))} -ar {sampling_rate} -ac 1 converted.wav`"
    cut_short = f"The sound file {path} is truncated or damaged. Copy it again, or keep what is left with {convert}."
    with _opened(path, "sound") as file:
        try:
            sound = soundfile.SoundFile(file)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"Can't read {path} as sound: {error.error_string} If the file is whole, convert it with {convert}."
            ) from error
        with sound:
            if sound.samplerate != sampling_rate:
                raise InputError(
                    f"{path} is sampled at {sound.samplerate} Hz, and the model takes {sampling_rate} Hz. "
                    f"Convert it with {convert}."
                )
            try:
                samples = sound.read(dtype="float32", always_2d=True)
            except (soundfile.LibsndfileError, ValueError, MemoryError) as error:
                raise InputError(cut_short) from error
            if _is_cut(sound, len(samples)):
                raise InputError(cut_short)
    if not len(samples):
        raise InputError(f"The sound file {path} holds no samples. Record, copy or download it again.")
    if not np.isfinite(samples).all():
        raise InputError(f"The sound file {path} has samples that are not finite. Record or convert it again.")
    return samples.mean(axis=1)
