"""Puts the daemon together from its parts, and takes it apart again."""

import os
import threading
from collections.abc import Callable
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from structlog.typing import FilteringBoundLogger

from arenad.server.backends import registry
from arenad.server.backends.compiling.cache import BuildCache
from arenad.server.backends.compiling.pool import CompilePool
from arenad.server.backends.printing import KernelOutput
from arenad.server.backends.workshop import Workshop
from arenad.server.core import policy
from arenad.server.core.ending import Reason
from arenad.server.core.errors import Unavailable
from arenad.server.core.notes import NOBODY, InFlight, Notebook, SharedNote
from arenad.server.core.sessions import Sessions
from arenad.server.core.watchdog import Watchdog
from arenad.server.frontends.grpc.server import Certificates, Endpoint, GrpcServer
from arenad.server.frontends.grpc.service import Identity, Service
from arenad.server.host.audit import Audit, measure_process
from arenad.server.host.config import Section, Tls
from arenad.server.host.handover import NOTES, Restart, Start

P = TypeVar("P", policy.Limits, policy.Timeouts)

_WORKER_IDLE_SECONDS = 120
# Before a restart, for the innocent sessions' clients to be told.
_LAST_WORDS_SECONDS = 0.3


class Daemon:
    def __init__(
        self, start: Start, output: KernelOutput, log: FilteringBoundLogger, on_restart: Callable[[Restart], None]
    ) -> None:
        """Serves once it returns. Raises `Unavailable`."""
        config, history = start.config, start.history
        self._config = config
        self._log = log
        self._on_restart = on_restart
        self._stopped = threading.Event()
        certificates = _read_certificates(config.tls)

        os.environ["POCL_CACHE_DIR"] = str(start.scratch / "pocl")
        cache = BuildCache(start.cache / "builds", config.limits.compile_cache)
        self._compilers = CompilePool(start.scratch, cache, config.limits.workers, config.limits.compile_memory)
        notebook = Notebook(start.scratch / NOTES)
        destructors = SharedNote(notebook.new_note(), InFlight(NOBODY, "cpu:0", "a module's destructor"))
        workshop = Workshop(start.scratch, start.cache, self._compilers, output, config.limits.binary_size, destructors)
        self.inventory = _open_devices(start, workshop, notebook)
        for name, why in self.inventory.unavailable.items():
            log.info("unavailable", name=name, why=why)

        self.watchdog = Watchdog(lambda error: log.error("alarm_failed", exc_info=error))
        self.watchdog.start()
        limits, timeouts = _policy(policy.Limits, config.limits), _policy(policy.Timeouts, config.timeouts)
        self._sessions = Sessions(
            self.inventory.devices, limits, timeouts, self.watchdog, notebook, log, lambda why: on_restart(Restart(why))
        )
        identity = Identity(
            version("arenad"), start.boot_id, history.restarts, self.inventory.unavailable, history.explain
        )
        endpoint = Endpoint(
            start.address,
            start.token,
            certificates,
            config.timeouts.keepalive,
            config.limits.connections,
            config.limits.sessions,
        )
        self._audit = Audit(config.audit, self._sessions, lambda: measure_process(start.scratch), history.drifted, log)
        self._server = GrpcServer(endpoint, Service(identity, self._sessions, self.watchdog, log))
        self.address = self._server.address
        threading.Thread(target=self._keep_auditing, name="audit", daemon=True).start()

    def shut_down(self) -> bool:
        """Whether every arena was released."""
        grace = self._config.timeouts.grace
        return self._end(Reason.SHUTDOWN, "the daemon is shutting down.", None if grace is None else grace + 1, 1)

    def make_way(self, why: str) -> None:
        """For a restart, which releases whatever this cannot."""
        self._end(Reason.RESTART, f"the daemon is restarting: {why}", _LAST_WORDS_SECONDS, 0.05)

    def _end(self, reason: Reason, why: str, patience: float | None, last_replies: float) -> bool:
        self._stopped.set()
        self._sessions.end_all(reason, why)
        released = self._sessions.wait_until_empty(patience)
        self._server.stop(last_replies)
        self._sessions.stop()
        self._compilers.shrink()
        self.watchdog.stop()
        return released

    def _keep_auditing(self) -> None:
        settings = self._config.audit
        while not self._stopped.wait(min(settings.interval, threading.TIMEOUT_MAX)):
            self._compilers.shrink(_WORKER_IDLE_SECONDS)
            try:
                finding = self._audit.check()
            except Exception as error:  # such as a folder that went as it was read; the next round will do
                self._log.warning("audit_failed", error=repr(error))
                continue
            if finding:
                figure, why = finding
                self._sessions.refuse_new(f"the daemon is about to restart: {why}")
                self._log.warning("draining", why=why, sessions=len(self._sessions.current()))
                self._sessions.wait_until_empty(settings.drain)
                self._on_restart(Restart(why, drifted=figure))
                return


def _open_devices(start: Start, workshop: Workshop, notebook: Notebook) -> registry.Inventory:
    config, history = start.config, start.history
    selection = registry.Selection(
        backends=None if config.backends == "auto" else config.backends,
        devices=None if config.devices == "all" else config.devices,
        guard=config.guard == "auto",
        set_aside=history.set_aside,
        proven_guards=history.proven_guards,
    )
    inventory = registry.open_devices(selection, workshop, notebook.new_note())
    # Once the service has run, it goes on with whichever devices are left.
    problems = [] if history.restarts else registry.find_missing(selection, inventory)
    if not problems and not inventory.devices:
        problems = ["no device works.", *(f"{name}: {why}" for name, why in inventory.unavailable.items())]
    if problems:
        raise Unavailable("\n".join(problems))
    return inventory


def _policy(kind: type[P], section: Section) -> P:
    return kind(**{field.name: getattr(section, field.name) for field in fields(kind)})


def _read_certificates(tls: Tls) -> Certificates | None:
    def read(key: str, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise Unavailable(f"cannot read tls.{key}, {path}: {error.strerror}.") from None

    if not (tls.cert and tls.key):
        return None
    client_ca = read("client_ca", tls.client_ca) if tls.client_ca else None
    return Certificates(read("cert", tls.cert), read("key", tls.key), client_ca)
