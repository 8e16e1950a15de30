"""A Ray to run actors on: the user's, or a private one that stays on loopback and leaves nothing behind."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from arenad.shared.address import Address
from arenad.shared.locking import try_lock
from arenad.tuning.errors import ProblemError, TuningFailed
from arenad.tuning.fleet import ray_settings

_PREFIX = "arenad-ray-"
_LONGEST_PARENT = 18  # Ray's sockets are deep in its folder, and a socket's path has at most 107 bytes.
_SPARE_BYTES = 128 << 20
_INSTALL = "In arenad's folder, run: pip install '.[ray]'"


@contextlib.contextmanager
def running_ray(address: str | None, actors: int, data_bytes: int) -> Iterator[Any]:
    """Gives the module `ray`, connected. If this program has connected it already, that connection is used and kept."""
    try:
        import ray
    except ImportError as error:
        raise TuningFailed(f"a fleet needs Ray, which is missing or broken ({error}). {_INSTALL}") from None
    if ray.is_initialized():
        yield ray
        return
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {}
        if address:
            _check_listening(address)
            stack.enter_context(ray_settings.for_joining())
        else:
            try:
                stack.enter_context(ray_settings.for_private())
            except (ImportError, AttributeError) as error:
                raise TuningFailed(
                    f"Ray {ray.__version__} was not started, since arenad cannot keep this release off the network "
                    f"({error}). {_INSTALL}, which brings one that it can. Or join a cluster of your own with --ray."
                ) from None
            options = {
                "include_dashboard": False,
                "num_cpus": min(actors, os.cpu_count() or 1),  # Actors ask for none. So many start at once.
                "num_gpus": 0,
                "object_store_memory": data_bytes + data_bytes // 4 + _SPARE_BYTES,
                "_temp_dir": stack.enter_context(_private_folder()),
            }
        stack.callback(ray.shutdown)
        try:
            with _keeping_sigterm(), warnings.catch_warnings(action="ignore"):
                ray.init(address or "local", log_to_driver=False, logging_level=logging.CRITICAL, **options)
        except Exception as error:  # Ray raises many kinds.
            what = f"join the Ray cluster at {address}" if address else "start Ray"
            raise TuningFailed(f"cannot {what}: {last_words(error)}") from None
        yield ray


def check_address(address: str) -> Address | None:
    """None for `auto`."""
    try:
        return None if address == "auto" else Address.parse(address.removeprefix("ray://"))
    except ValueError:
        raise ProblemError(
            f"{address!r} is not the address of a Ray cluster. Write HOST:PORT, such as head:6379, or auto."
        ) from None


def last_words(error: Exception) -> str:
    """Ray's errors hold whole tracebacks, whose last line has the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (
        lines[-1].strip() if any("Traceback" in line or 'File "' in line for line in lines) else " ".join(lines)[:400]
    )


def _check_listening(address: str) -> None:
    if where := check_address(address):
        try:
            socket.create_connection((where.host, where.port), 5).close()
        except (OSError, UnicodeError) as error:
            raise TuningFailed(
                f"no Ray cluster answers at {address}: {getattr(error, 'strerror', None) or error}. Give the address "
                "that `ray start --head` printed, or leave out --ray for a local one."
            ) from None


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray puts in a handler of its own, with another exit status."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _private_folder() -> Iterator[str]:
    """Its lock tells the next run whether it is in use, or was left by a driver that was killed."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT and sys.platform != "win32":
        parent = "/tmp"
    for left in Path(parent).glob(f"{_PREFIX}*/lock"):
        with contextlib.suppress(OSError):
            with left.open("r+b") as lock:
                abandoned = left.stat().st_size and try_lock(lock)
            if abandoned:
                shutil.rmtree(left.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder,
        Path(folder, "lock").open("wb", buffering=0) as held,
    ):
        try_lock(held)
        held.write(b"\n")  # Only now may another run try it.
        try:
            yield folder
        finally:
            _end_processes(folder)


def _end_processes(folder: str) -> None:
    """Ray does not end those that it had started when Ctrl-C cut its start short."""
    doomed: list[psutil.Process] = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(folder in word for word in child.cmdline()):
                doomed += [child, *child.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(doomed, 2)
