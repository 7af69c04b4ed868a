"""The libraries that only pictures and sounds need."""

from importlib import import_module
from typing import Literal

from exportkit.errors import InputError, brief

_EXTRAS = {"image": ("Pictures", "Pillow", "PIL.Image"), "audio": ("Sound files", "soundfile", "soundfile")}


def require_extra(extra: Literal["image", "audio"]) -> None:
    media, library, module = _EXTRAS[extra]
    try:
        import_module(module)
    except ImportError as error:
        raise InputError(f"{media} need {library}. Install it with `pip install 'exportkit[{extra}]'`.") from error
    except OSError as error:
        raise InputError(f"{library} needs a system library. Install the one it names: {brief(error)}") from error
