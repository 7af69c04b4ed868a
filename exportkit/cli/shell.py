"""What surrounds every command: progress on stderr, quiet libraries, and errors as exit statuses."""

from __future__ import annotations

import gc
import io
import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import typer

from exportkit.errors import ExportkitError, brief
from exportkit.progress import log

INTERRUPTED = 130
MAX_NEW_TOKENS = 128
_GLANCE = 0.1  # seconds
_HALF_A_CORE = 50  # percent


def prepare_streams() -> None:
    """Text that the locale can't spell is escaped, not fatal."""
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:  # never so on Windows
        # The libraries can't open a path that this locale can't spell.
        os.environ.setdefault("PYTHONIOENCODING", "ascii")
        os.execv(sys.executable, [sys.executable, "-X", "utf8", "-m", "exportkit", *sys.argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def shorten_spinning() -> None:
    """Make torch's threads sleep soon when they wait for each other. OpenMP reads this once, as torch is imported.

    By default they spin for milliseconds at the end of each operator. If another process has taken a core, they spin
    while the thread that they wait for can't run, and an eager model is ten times slower or worse. On an idle
    machine they keep spinning, since waking them costs up to a third of the time.
    """
    if {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & os.environ.keys():
        return
    if sum(psutil.cpu_percent(_GLANCE, percpu=True)) >= _HALF_A_CORE:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ["GOMP_SPINCOUNT"] = "1000"  # GNU's OpenMP then still spins for the microseconds between operators


def spare_imports() -> None:
    """Keep the garbage collector off what the libraries' imports make, until it first runs outside of one."""

    def on_collection(phase: str, _: object) -> None:
        if phase != "start":
            return
        if any("frozen importlib" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())):
            gc.freeze()
        elif "torch" in sys.modules:
            gc.callbacks.remove(on_collection)

    gc.callbacks.append(on_collection)


class _Progress(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        print(f"[{time.monotonic() - self._start:5.1f}s] {record.getMessage()}", file=sys.stderr, flush=True)


def _quiet_libraries() -> None:
    warnings.simplefilter("ignore")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Libraries add handlers of their own when they are imported, so their records are stopped at the source.
    handle = logging.Logger.handle
    logging.Logger.handle = lambda self, record: handle(self, record) if self is log else None  # type: ignore[method-assign]


@contextmanager
def command(verbose: bool) -> Iterator[None]:
    log.setLevel(logging.INFO)
    log.handlers[:], log.propagate = [_Progress()], False
    gc.set_threshold(100_000, 50)  # importing and tracing make millions of objects, and nearly all stay alive
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not verbose:
        _quiet_libraries()
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise
    except Exception as error:
        if verbose:
            traceback.print_exc()
        known = isinstance(error, ExportkitError)
        message = (
            error if known else f"{type(error).__name__}: {brief(error)}. Run again with --verbose for the traceback."
        )
        print(f"Error: {message}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", ExportkitError.exit_status)) from None
    finally:
        gc.freeze()  # spares the interpreter a last walk over them
