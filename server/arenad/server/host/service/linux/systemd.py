"""Installs and controls the unit."""

import shlex
import subprocess
import time
from pathlib import Path

from arenad.server.core.errors import Unavailable
from arenad.server.host.access.places import Places
from arenad.server.host.service.control import Needs, State, Step, program_paths, service_name
from arenad.server.host.service.linux.access import Account
from arenad.server.host.service.linux.unit import config_of, write_unit

_SIGNATURE = "# arenad under systemd."  # how the shipped unit begins
_STATES: dict[str, State] = {
    "active": "running",
    "reloading": "running",
    "activating": "starting",
    "deactivating": "stopping",
    "failed": "failed",
}


class Systemd:
    def __init__(self, instance: str | None) -> None:
        self.name = self.account = service_name(instance)
        self.state_folder = Path("/var/lib", self.name)
        self.log = f"journalctl -u {self.name}"
        self._unit = Path("/etc/systemd/system", f"{self.name}.service")
        self._account = Account(self.account, Places.of_machine(instance))

    def status(self) -> tuple[State, int]:
        if not self._unit.exists():
            return "not installed", 0
        shown = self._systemctl("show", "--property=ActiveState,MainPID")
        facts = dict(line.split("=", 1) for line in shown.splitlines())
        return _STATES.get(facts["ActiveState"], "stopped"), int(facts["MainPID"])

    def installed_config(self) -> Path | None:
        return config_of(self._installed_unit())

    def obstacles(self, needs: Needs) -> list[str]:
        found = []
        if not Path("/run/systemd/system").is_dir():
            found.append("systemd does not run this machine. Have its own service manager run `arenad serve`.")
        if foreign := self._why_not_ours():
            found.append(foreign)
        if why := next(filter(None, map(self._account.why_unreachable, program_paths())), None):
            found.append(
                f"the service could not run this installation of arenad: {why}. Install it where every account can "
                "read it, with the system's Python. As root, in arenad's source folder:\n"
                "    umask 022 && /usr/bin/python3 -m venv /opt/arenad && /opt/arenad/bin/pip install '.[opencl]'\n"
                "Then run this command again, with /opt/arenad/bin/arenad."
            )
        if why := next(filter(None, map(self._account.why_unreachable, needs.files)), None):
            found.append(f"the service could not read all its files: {why}. Keep them in {Places.of_machine().folder}.")
        return found

    def is_current(self, needs: Needs) -> bool:
        return self._installed_unit() == write_unit(needs.config)

    def installation(self, needs: Needs) -> list[Step]:
        unit = write_unit(needs.config)
        account = f'u {self.account} - "arenad service" {self.state_folder}'
        files = ", ".join(map(str, needs.files))
        return [
            _command("systemd-sysusers", "--inline", "g video -", "g render -", account),
            Step(f"let the group {self.account} read {files}", lambda: self.grant(needs)),
            Step(f"write {self._unit}\n{unit}", lambda: self._write(unit)),
            _command("systemctl", "daemon-reload"),
            _command("systemctl", "enable", self._unit.name),
        ]

    def removal(self) -> list[Step]:
        if why := self._why_not_ours():
            raise Unavailable(why)
        return [
            _command("systemctl", "disable", self._unit.name),
            Step(f"delete {self._unit}", self._unit.unlink),
            _command("systemctl", "daemon-reload"),
        ]

    def grant(self, needs: Needs) -> None:
        needs.refuse_under(self.state_folder, Path("/var/log", self.name))
        self._account.grant(needs)

    def start(self) -> None:
        began = time.time()
        self._forget_failures()
        try:
            self._systemctl("start")
        except Unavailable as error:
            self._systemctl("stop")  # Else it would be tried again for ever.
            _run("journalctl", "--sync", check=False)
            said = _run("journalctl", "-qu", self._unit.name, f"--since=@{began:.6f}", "-n20", "-ocat", check=False)
            raise Unavailable(f"{self.name} did not start.\n{said or error}") from None

    def stop(self) -> None:
        self._systemctl("stop")
        self._forget_failures()

    def ask_to_reload(self) -> None:
        self._systemctl("reload")

    def _forget_failures(self) -> None:
        """systemd refuses this for a unit that it has not loaded, which has none to forget."""
        self._systemctl("reset-failed", check=False)

    def _why_not_ours(self) -> str:
        if not (unit := self._installed_unit()) or unit.startswith(_SIGNATURE):
            return ""
        return f"{self._unit} was not written by arenad, and is left alone. Move it away, or use --instance."

    def _installed_unit(self) -> str:
        return self._unit.read_text("utf-8", "replace") if self._unit.exists() else ""

    def _write(self, unit: str) -> None:
        if self._unit.is_symlink():
            raise Unavailable(
                f"{self._unit} is masked, or is a link. Run `systemctl unmask {self.name}`, or remove it."
            )
        self._unit.write_text(unit, "utf-8")
        self._unit.chmod(0o644)

    def _systemctl(self, *arguments: str, check: bool = True) -> str:
        return _run("systemctl", *arguments, self._unit.name, check=check)


def _command(*command: str) -> Step:
    return Step(f"run {shlex.join(command)}", lambda: _run(*command))


def _run(*command: str, check: bool = True) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if check and result.returncode:
        raise Unavailable(f"`{shlex.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout.strip()
