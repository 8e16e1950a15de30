"""The record from which a killed run goes on: a header, then one line of JSON for each result, on disk as it comes."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from arenad.client import Conditions, Device, Resources, Timing
from arenad.shared.locking import try_lock
from arenad.tuning.errors import JournalError, TuningFailed
from arenad.tuning.problems.problem import Problem
from arenad.tuning.records import Origin, Trial
from arenad.tuning.search.strategies import key

_FORMAT = "arenad journal"
_VERSION = 2
_READABLE = (1, 2)  # A line of version 1 lacks the keys below, and `rules`.
_SINCE_VERSION_2 = ("inputs", "needs_zeros", "notices", "rounds_ms")
_DEVICE = ("name", "architecture", "driver_version")
_START = json.dumps({"format": _FORMAT})[:-1].encode()
_LOCKED_BYTE = (1 << 31) - 2  # Windows lets nobody else read a locked byte, so it is far beyond the end.
_REMEDY = "To start afresh, delete it or choose another folder with --out."


class Journal:
    """It is this process's alone until it is closed."""

    def __init__(self, path: Path, problem: Problem) -> None:
        self.trials: dict[object, Trial] = {}
        """The latest of each configuration, by its key."""
        self.confirmations: dict[object, Trial] = {}
        """Those that still count. A time is only compared with others that were taken with it."""
        self.of_fleet = False
        """Whether trials name their device. All do or none does."""
        self._path = path
        self._first_device = Origin("", "", "", "", "")
        self._problem = problem
        self._rules = problem.rules()
        self._header: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "problem": problem.fingerprint()}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            why = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
            raise JournalError(f"cannot write {path}: {why}. Choose another folder with --out.") from None
        with contextlib.ExitStack() as on_failure, self._writing():
            on_failure.callback(self.close)
            self._file.seek(_LOCKED_BYTE)
            if not try_lock(self._file):
                raise JournalError(
                    f"{path} is in use by another run. Wait for it, or choose another folder with --out."
                )
            self._file.seek(0)
            self._read(self._file.read())
            on_failure.pop_all()

    def begin(self, device: Device, fleet: bool = False) -> None:
        """Before anything is recorded. Only a `fleet` may bring another model of device."""
        origins = (trial.origin or self._first_device for trial in self.trials.values())
        models = dict.fromkeys(f"{origin.name} ({origin.architecture})" for origin in origins)
        if not models:
            with self._writing():
                self._file.truncate(0)
            self._append(self._header | {"device": {name: getattr(device, name) for name in _DEVICE}})
        elif not fleet and (model := f"{device.name} ({device.architecture})") not in models:
            raise JournalError(
                f"{self._path} was measured on {' and '.join(models)}, and {device.id} is {model}. "
                f"Their times cannot be compared. {_REMEDY}"
            )
        if fleet:
            self._name_devices()

    def record(self, trial: Trial, kind: str = "trial") -> None:
        self._keep(trial, kind)  # first, since Ctrl-C is likeliest during the wait for the disk
        entry = {"kind": kind, **dataclasses.asdict(trial), "timestamp": trial.timestamp.isoformat()}
        entry["rules"] = self._rules
        del entry["output"]
        if not trial.origin:
            del entry["origin"]
        self._append(entry)

    def close(self) -> None:
        self._file.close()

    def _keep(self, trial: Trial, kind: str) -> None:
        if trial.origin:
            self._name_devices()
        if kind == "confirmation":
            self._forget_confirmations(lambda kept: kept.origin != trial.origin)
            self.confirmations[key(trial.configuration)] = trial
            return
        self.trials.pop(key(trial.configuration), None)
        self.trials[key(trial.configuration)] = trial
        self._forget_confirmations(lambda _: True)

    def _recall(self, trial: Trial, kind: str, rules: str | None) -> None:
        """A first time outlives a change of the rules, since no configuration wins on it. Other results may not.

        Version 1 had fewer checks, so what failed then would fail now.
        """
        if rules not in (None, self._rules) and trial.status in ("wrong_answer", "crash", "timeout"):
            message = f"it gave {trial.status} before the problem's `fill`, `scratch` or `reference` changed."
            trial = dataclasses.replace(trial, status="error", message=message, needs_zeros=())
        if kind != "confirmation" or rules == self._rules or trial.status not in ("ok", "error"):
            self._keep(trial, kind)
        else:
            self.confirmations.pop(key(trial.configuration), None)

    def _forget_confirmations(self, stale: Callable[[Trial], bool]) -> None:
        """A failure on the configuration's own kind of device always counts."""
        for name, kept in list(self.confirmations.items()):
            if stale(kept) and not kept.overturns(self.trials.get(name, kept)):
                del self.confirmations[name]

    def _name_devices(self) -> None:
        """What came before the fleet was measured on the device in the header."""
        if not self.of_fleet:
            self.of_fleet = True
            for kept in (self.trials, self.confirmations):
                kept |= {name: dataclasses.replace(trial, origin=self._first_device) for name, trial in kept.items()}

    def _read(self, content: bytes) -> None:
        *lines, last = content.split(b"\n")
        if not lines and _START.startswith(last[: len(_START)]):  # Even the header was cut.
            return
        try:
            header = json.loads(lines[0])
            version = header["version"] if header["format"] == _FORMAT else None
        except (ValueError, LookupError, TypeError, RecursionError):
            version = None
        if version not in _READABLE:
            what = "is not a journal of arenad's" if version is None else f"has version {version}, not {_VERSION}"
            raise JournalError(f"{self._path} {what}. {_REMEDY}")
        try:
            json.loads(last)
            lines.append(last)
        except (ValueError, RecursionError):
            self._file.truncate(len(content) - len(last))
            last = b""
        if not any(map(bytes.strip, lines[1:])):
            return
        with self._damage_at(1):
            changed = [part for part, value in self._header["problem"].items() if header["problem"].get(part) != value]
            self._first_device = Origin("", "", *(header["device"][name] for name in _DEVICE))
        if changed:
            raise JournalError(f"{self._path} is for another problem: the {' and '.join(changed)} changed. {_REMEDY}")
        allowed = {name: set(values) for name, values in self._problem.parameters.items()}
        for number, line in enumerate(lines[1:], 2):
            with self._damage_at(number):
                if line.strip():
                    self._recall(_read_trial(entry := json.loads(line), allowed), entry["kind"], entry.get("rules"))
        if last:
            self._file.write(b"\n")

    def _append(self, entry: Mapping[str, object]) -> None:
        line = json.dumps(entry).encode() + b"\n"
        with self._writing():
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TuningFailed(f"cannot write {self._path}: {error.strerror}. Mend that, and run again.") from None

    @contextlib.contextmanager
    def _damage_at(self, number: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            remedy = "Delete the line, and its configuration is tried again." if number > 1 else _REMEDY
            raise JournalError(f"{self._path}:{number}: the line is damaged. {remedy}") from None


def _read_trial(entry: dict[str, Any], allowed: Mapping[str, set[Any]]) -> Trial:
    names = (
        field.name for field in dataclasses.fields(Trial) if field.name not in ("origin", "output", *_SINCE_VERSION_2)
    )
    values = {name: entry[name] for name in names}
    values["inputs"] = int(entry.get("inputs", 0))
    values["needs_zeros"] = tuple(map(int, entry.get("needs_zeros", ())))
    values["notices"] = tuple(map(str, entry.get("notices", ())))
    values["rounds_ms"] = tuple(map(float, entry.get("rounds_ms", ())))
    values["origin"] = entry.get("origin") and Origin(**entry["origin"])
    values["timestamp"] = datetime.fromisoformat(entry["timestamp"])
    values["resources"] = entry["resources"] and Resources(**entry["resources"])
    if timing := entry["timing"]:
        conditions = timing["conditions"] and Conditions(**timing["conditions"])
        values["timing"] = Timing(tuple(map(float, timing["samples_ms"])), conditions, timing["discarded"])
    trial = Trial(**values)
    known = trial.configuration.keys() == allowed.keys() and all(
        v in allowed[n] for n, v in trial.configuration.items()
    )
    if not known or (trial.status == "ok" and not (trial.timing and trial.timing.samples_ms)):
        raise ValueError
    return trial
