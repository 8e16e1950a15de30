"""`arenad status` for several daemons."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import typer
from rich.console import Console, Group, RenderableType
from rich.text import Text

from arenad.cli.exits import FAILED
from arenad.cli.status import format_age, watch_with
from arenad.cli.tables import make_table
from arenad.cli.target import Target, fleet_of, with_options
from arenad.client import ArenadError, AuthError, Status
from arenad.server.core.units import format_bytes, plural
from arenad.tuning.fleet.finder import ask_all

_HEADINGS = ("daemon", "state", "device", "name", "driver", "memory", "sessions")
_PIPE_WIDTH = 250  # so that a row is one line, for grep

Answers = Mapping[str, Status | ArenadError]


def run(targets: Sequence[Target], fleet_file: Path | None, as_json: bool, watch: bool) -> None:
    members = fleet_of(targets, fleet_file)

    def ask() -> Answers:
        pairs = zip(members, ask_all(members), strict=True)
        return {member.address: answer if isinstance(answer, ArenadError) else answer[0] for member, answer in pairs}

    def describe(answers: Answers) -> tuple[RenderableType, object]:
        errors = {a: with_options(str(e), fleet_file) for a, e in answers.items() if isinstance(e, ArenadError)}
        records = [
            {"address": address, **(asdict(answer) if isinstance(answer, Status) else {"error": errors[address]})}
            for address, answer in answers.items()
        ]
        return _render(answers, errors), {"daemons": records}

    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            watch_with(lambda: describe(ask()), as_json)
        return
    view, record = describe(answers := ask())
    if as_json:
        print(json.dumps(record, indent=2))
    else:
        Console(width=None if Console().is_terminal else _PIPE_WIDTH).print(view)
    if any(isinstance(answer, ArenadError) for answer in answers.values()):
        raise typer.Exit(FAILED)


def _render(answers: Answers, errors: Mapping[str, str]) -> RenderableType:
    statuses: dict[str, Status] = {}
    twins: dict[str, str] = {}  # other names of a daemon that is listed already
    for address, answer in answers.items():
        if isinstance(answer, Status):
            if first := next((known for known, status in statuses.items() if status.boot_id == answer.boot_id), None):
                twins[address] = first
            else:
                statuses[address] = answer
    summary = (
        f"\n{len(statuses)} of {plural(len(answers) - len(twins), 'daemon')} up, "
        f"{plural(sum(len(status.devices) for status in statuses.values()), 'device')}, "
        f"{plural(sum(status.totals.sessions for status in statuses.values()), 'session')}"
    )
    troubles = [f"{address}: {error}" for address, error in errors.items()] + [
        f"{address}: {plural(status.failed_releases, 'release')} failed; see the daemon's log."
        for address, status in statuses.items()
        if status.failed_releases
    ]
    rows: list[Sequence[object]] = []
    for address, answer in answers.items():
        rows += [(address, f"same as {twins[address]}")] if address in twins else _rows(address, answer)
    return Group(make_table(_HEADINGS, rows), Text(summary), *(Text(trouble, "red") for trouble in troubles))


def _rows(address: str, status: Status | ArenadError) -> Iterator[Sequence[object]]:
    if isinstance(status, ArenadError):
        yield address, "refuses" if isinstance(status, AuthError) else "no answer"
        return
    state = f"up {format_age(status.uptime)}" + (f", {plural(status.restarts, 'restart')}" if status.restarts else "")
    if not status.devices:
        yield address, state, "none"
    for device in status.devices:
        sessions = [session for session in status.sessions if session.device == device.id]
        held = sum(session.buffer_bytes + session.module_bytes for session in sessions)
        use = f"{len(sessions)} ({format_bytes(held)})" if sessions else 0
        yield address, state, device.id, device.name, device.driver_version, format_bytes(device.memory_bytes), use
