"""Structured logs."""

import contextlib
import logging
import sys
import threading
from typing import TextIO

import structlog
from structlog.typing import FilteringBoundLogger, Processor

from arenad.server.host.config import Log


class _Sink:
    """A full disk or a closed pipe loses log lines, and must not break a teardown."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = threading.Lock()  # keeps lines whole

    def write(self, line: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._stream.write(line + "\n")
            self._stream.flush()

    debug = info = warning = error = critical = write


class _Forward(logging.Handler):
    def __init__(self, log: FilteringBoundLogger) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        self._log.warning("library_warning", library=record.name, text=record.getMessage()[:2000])


def open_log(settings: Log) -> FilteringBoundLogger:
    """Also takes over the process's other ways of complaining. Raises `OSError`."""
    stream = settings.file.open("a", encoding="utf-8", errors="backslashreplace") if settings.file else sys.stderr
    processors: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")]
    if settings.format == "console" or (settings.format == "auto" and stream.isatty()):
        # repr() keeps a client's control characters off the terminal.
        plain = structlog.dev.plain_traceback
        processors.append(
            structlog.dev.ConsoleRenderer(colors=stream.isatty(), repr_native_str=True, exception_formatter=plain)
        )
    else:
        processors += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    wrapper = structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[settings.level.upper()])
    log: FilteringBoundLogger = structlog.wrap_logger(_Sink(stream), processors, wrapper).bind()
    logging.getLogger().handlers = [_Forward(log)]
    logging.captureWarnings(True)
    return log
