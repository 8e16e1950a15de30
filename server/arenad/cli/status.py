"""`arenad status`."""

import contextlib
import json
import re
import time
from dataclasses import asdict
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from arenad.cli.exits import WRONG_USAGE, fail
from arenad.cli.tables import make_table
from arenad.client import ArenadError, Client, InvalidArgument, ServerUnavailable, Status, connect
from arenad.server.core.units import format_bytes, plural


def run(address: str | None, as_json: bool, watch: bool, ca: Path | None, cert: Path | None, key: Path | None) -> None:
    if bool(cert) != bool(key):
        fail("--cert and --key go together. Give both, or neither.", WRONG_USAGE)
    try:
        client = connect(address, ca=ca, cert=cert, key=key)
    except InvalidArgument as error:
        fail(f"{'--address' if address else 'ARENAD_ADDRESS'}: {error}", WRONG_USAGE)
    except ArenadError as error:
        fail(_with_options(str(error)))
    with client:
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(client, as_json)
        elif as_json:
            print(json.dumps(asdict(client.status()), indent=2))
        else:
            Console().print(_render(client.address, client.status()))


def _with_options(advice: str) -> str:
    """The client's advice names Python's keywords, which are of no use in a shell."""
    return re.sub(r"\b(ca|cert|key)=", r"--\1", advice.replace("Pass token=, or set", "Set"))


def _watch(client: Client, as_json: bool) -> None:
    console = Console()
    live = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    with live or contextlib.nullcontext():
        while True:
            view: RenderableType
            try:
                status = client.status()
                view, record = _render(client.address, status), asdict(status)
            except ServerUnavailable as error:
                view, record = Text(str(error)), {"error": str(error)}
            if as_json:
                print(json.dumps(record), flush=True)
            elif live:
                live.update(view, refresh=True)
            else:
                console.print(view)
            time.sleep(1)


def _render(address: str, status: Status) -> RenderableType:
    totals = status.totals
    parts: list[RenderableType] = [
        Text(
            f"arenad {status.version} at {address}: boot {status.boot_id}, pid {status.pid}, "
            f"up {_age(status.uptime)}, {plural(status.restarts, 'restart')}\n"
        ),
        make_table(
            ["device", "name", "memory", "guard"],
            [[d.id, d.name, format_bytes(d.memory_bytes), "on" if d.guarded else "off"] for d in status.devices],
        ),
    ]
    if status.sessions:
        rows = [
            [
                s.id,
                s.device,
                s.peer,
                s.state,
                _age(s.age),
                s.buffers,
                format_bytes(s.buffer_bytes + s.module_bytes),
                s.modules,
            ]
            for s in status.sessions
        ]
        parts += [
            Text(),
            make_table(["session", "device", "peer", "state", "age", "buffers", "memory", "modules"], rows),
        ]
    parts.append(
        Text(
            f"\n{plural(totals.sessions, 'session')}, {plural(totals.buffers, 'buffer')} "
            f"({format_bytes(totals.buffer_bytes)}), {plural(totals.modules, 'module')}"
        )
    )
    if status.endings:
        parts.append(Text("Ended: " + ", ".join(f"{count} by {reason}" for reason, count in status.endings.items())))
    if status.failed_releases:
        parts.append(Text(f"{plural(status.failed_releases, 'release')} failed; see the daemon's log.", "red"))
    return Group(*parts)


def _age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"
