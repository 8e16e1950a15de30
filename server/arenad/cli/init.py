"""`arenad init`, `arenad token` and `arenad cert`."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from arenad.cli.exits import WRONG_USAGE, fail
from arenad.server import system
from arenad.server.host.access.authority import check_host
from arenad.server.host.access.certificates import expiry
from arenad.server.host.access.instance import InitOptions, Setup, refuse_foreign
from arenad.server.host.access.places import CLIENT, Places
from arenad.server.host.config.file import ConfigError, load_config
from arenad.shared.address import DEFAULT_ADDRESS, Address

_METRICS_OFFSET = 2000
_RELOAD = "\nA running daemon takes this up at `arenad service reload`, or at SIGHUP."


def initialize(
    instance: str | None,
    folder: Path | None,
    hosts: Sequence[str],
    port: int | None,
    metrics_port: int | None,
    devices: Sequence[str],
    mutual: bool,
) -> None:
    with _setup(instance, folder) as setup:
        places, root = setup.places, Places.find(None, folder)
        taken = _ports_in_use(root, but=places)
        chosen = port or next(n for n in range(Address.parse(DEFAULT_ADDRESS).port, 65536) if n not in taken)
        metrics = metrics_port or chosen + (_METRICS_OFFSET if chosen + _METRICS_OFFSET < 65536 else -_METRICS_OFFSET)
        if metrics == chosen:
            fail("--metrics-port must differ from the daemon's own port.", WRONG_USAGE)
        if not places.config.exists() and (clash := next((n for n in (chosen, metrics) if n in taken), None)):
            fail(f"port {clash} is taken by {taken[clash]}. Choose another with --port or --metrics-port.", WRONG_USAGE)
        names = [name.strip().lower() for device in devices for name in device.split(",")]
        if not all(names):
            fail("--device needs an ID or a UUID, as `arenad doctor` shows them.", WRONG_USAGE)
        wanted = InitOptions(_check_hosts(hosts), chosen, metrics, names, mutual)
        system.create_guarded_folder(root.folder)
        refuse_foreign(root.folder)
        setup.initialize(wanted)

        print(f"Made in {places.folder}:" if setup.made else f"{places.folder} is already set up; nothing changed.")
        for path in setup.made:
            print(f"  {path.name}")
        config = setup.config()
        unmet = {
            "listen": (port and config.listen.port != port) or (config.listen.is_loopback > wanted.listen.is_loopback),
            "metrics.listen": metrics_port and getattr(config.metrics.listen, "port", None) != metrics_port,
            "devices": names and set(config.devices) != set(names),
            "tls.client_ca": mutual and not config.tls.client_ca,
        }
        if keys := [key for key, differs in unmet.items() if differs]:
            _warn(f"the config was kept, and is not as you asked. Change {', '.join(keys)} in {places.config}.")
        unused = {"tls.cert": places.cert, "tls.key": places.key} if config.tls.cert is None else {}
        unused |= {"auth.tokens": places.tokens} if config.auth.tokens is None else {}
        if unused:
            settings = ", ".join(f"{key} to {path.name}" for key, path in unused.items())
            _warn(
                f"the config was kept, and is not secured yet. Set {settings} in {places.config}, and run this again."
            )
            return
        where = (f" --instance {instance}" if instance else "") + (f" --dir {_quoted(root.folder)}" if folder else "")
        if missing := [host for host in wanted.hosts if host not in setup.hosts()]:
            options = "".join(f" --host {host}" for host in missing)
            _warn(f"the certificate was kept, and lacks a host. Run `arenad cert renew{where}{options}`.")
        _say_what_next(places, config.listen, instance, as_service=folder is None and system.is_administrator())


def add_token(instance: str | None, folder: Path | None, name: str, out: Path | None) -> None:
    with _setup(instance, folder) as setup:
        print(f"Hand {setup.add_token(name, out)} to {name}, as you would a password.{_RELOAD}")


def remove_token(instance: str | None, folder: Path | None, name: str) -> None:
    with _setup(instance, folder) as setup:
        setup.remove_token(name)
    print(f"Removed {name}. Sessions that are open go on; `arenad end` ends them.{_RELOAD}")


def list_tokens(instance: str | None, folder: Path | None) -> None:
    with _setup(instance, folder) as setup:
        for name in setup.tokens():
            print(name)


def renew(instance: str | None, folder: Path | None, hosts: Sequence[str], days: int) -> None:
    with _setup(instance, folder) as setup:
        until = expiry(setup.renew(_check_hosts(hosts), days))
        print(f"{setup.places.cert} is good until {until:%Y-%m-%d}, for {', '.join(setup.hosts())}.{_RELOAD}")


@contextlib.contextmanager
def _setup(instance: str | None, folder: Path | None) -> Iterator[Setup]:
    places = Places.find(instance, folder)
    try:
        yield Setup(places)
    except OSError as error:
        why = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        hint = " Run this as its owner or an administrator." if isinstance(error, PermissionError) else ""
        fail(f"cannot use {error.filename or places.folder}: {why}.{hint}")


def _check_hosts(hosts: Sequence[str]) -> list[str]:
    try:
        return [check_host(name) for host in hosts for name in host.split(",")]
    except ValueError as error:
        fail(f"--host: {error}", WRONG_USAGE)


def _ports_in_use(root: Places, but: Places) -> dict[int, Path]:
    """By the other instances' configs, whether or not they run."""
    taken: dict[int, Path] = {}
    for path in {root.config, *root.folder.glob(f"*/{root.config.name}")} - {but.config}:
        with contextlib.suppress(ConfigError):
            config = load_config(path)
            taken |= {address.port: path for address in (config.listen, config.metrics.listen) if address}
    return taken


def _say_what_next(places: Places, listen: Address, instance: str | None, *, as_service: bool) -> None:
    if listen.is_loopback:
        print(f"\nThe daemon listens on {listen}, for this machine alone. Only --host opens a new one to the network.")
    else:
        print(f"\nThe daemon listens on {listen}. Open port {listen.port} in the firewall.")
    if as_service:
        print(f"Start it:  arenad service install{f' --instance {instance}' if instance else ''}")
    else:
        print(f"Start it:  arenad serve --config {_quoted(places.config)}")
    if (bundle := places.bundle(CLIENT)).exists():
        print(f"Hand {bundle} to clients, as you would a password: its holder can run code here.")
        print(f"They use:  arenad status --bundle {bundle.name}, connect(bundle=...) or ARENAD_BUNDLE")


def _quoted(path: Path) -> str:
    return f'"{path}"' if " " in str(path) else str(path)


def _warn(text: str) -> None:
    print(f"arenad: {text}", file=sys.stderr)
