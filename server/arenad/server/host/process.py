"""The daemon's process: does its imports, waits as a standby, serves, and says how it ends."""

import contextlib
import gc
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable

from arenad.server import system
from arenad.server.backends import registry
from arenad.server.backends.printing import KernelOutput
from arenad.server.core.errors import Unavailable
from arenad.server.host.daemon import Daemon
from arenad.server.host.handover import Failed, Heartbeat, Ready, Restart, Start, Stop
from arenad.server.host.logs import open_log


def main() -> None:
    supervisor = system.adopt_parent()
    output = KernelOutput(system.NativeOutput().take)
    registry.preload(sys.argv[1:])
    gc.freeze()  # Full collections then skip the modules, and hold the GIL for far less time.
    status = 0
    try:
        with contextlib.suppress(EOFError, BrokenPipeError):
            _serve(supervisor.recv(), output, supervisor.send)
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        os._exit(status)  # A thread that is stuck in a kernel would keep the interpreter from ever exiting.


def _serve(start: Start, output: KernelOutput, tell: Callable[[object], None]) -> None:
    log = open_log(start.config.log).bind(boot_id=start.boot_id)
    events: queue.SimpleQueue[Heartbeat | Restart | Stop] = queue.SimpleQueue()

    def on_thread_failure(failure: threading.ExceptHookArgs) -> None:
        """It may have been gRPC's listener or a teardown. The heartbeat would go on without either."""
        log.error("thread_failed", exc_info=failure.exc_value)
        events.put(Restart(f"one of its threads failed with {failure.exc_value!r}."))

    threading.excepthook = on_thread_failure
    try:
        daemon = Daemon(start, output, log, events.put)
    except (Unavailable, OSError) as error:
        tell(Failed(str(error)))
        return
    # Only now, since drivers install handlers of their own as they start.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: events.put(Stop()))

    devices = daemon.inventory.devices
    guarded = [device.info.id for device in devices if not device.guard_note]
    log.info(
        "serving", address=str(daemon.address), pid=os.getpid(), devices=[d.info.id for d in devices], guarded=guarded
    )
    tell(Ready(daemon.address, frozenset(guarded)))

    # The beat passes through the watchdog, so that it stops if deadlines do.
    beat = daemon.watchdog.alarm(lambda: events.put(Heartbeat()))
    event: Heartbeat | Restart | Stop = Heartbeat()
    while isinstance(event, Heartbeat):
        beat.set(min(1.0, (start.config.timeouts.heartbeat or 4) / 4))
        event = events.get()
        tell(event)

    if isinstance(event, Restart):
        daemon.make_way(event.why)
    else:
        log.info("stopped", all_released=daemon.shut_down())


if __name__ == "__main__":
    main()
