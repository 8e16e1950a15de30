"""`arenad serve`, from a config to a running supervisor."""

import signal
from collections.abc import Callable
from pathlib import Path

from arenad.server.core.errors import Unavailable
from arenad.server.host.config import Config
from arenad.server.host.configfile import ConfigError
from arenad.server.host.logs import open_log
from arenad.server.host.state import find_token, run_folder
from arenad.server.host.supervisor import Supervisor
from arenad.v1.conventions import Address, state_dir


def serve(config: Config, on_ready: Callable[[Address], None]) -> None:
    """Until SIGTERM or Ctrl-C. Raises `ConfigError` or `Unavailable`."""
    _check_servable(config)
    try:
        log = open_log(config.log)
    except OSError as error:
        raise ConfigError(f"cannot open log.file, {config.log.file}: {error.strerror}.") from None
    except UnicodeEncodeError:
        raise ConfigError(f"cannot open log.file, {config.log.file}: its name needs a UTF-8 locale.") from None
    state = state_dir()
    try:
        for private in (state, state / "cache"):
            private.mkdir(mode=0o700, parents=True, exist_ok=True)
        token = find_token()
        with run_folder(state) as folder:
            supervisor = Supervisor(config, token, folder, state / "cache", log, on_ready)
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: supervisor.stop())
            supervisor.run()
    except OSError as error:
        why = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror or error
        which = f" ({error.filename})" if error.filename and str(error.filename) != str(state) else ""
        raise Unavailable(
            f"cannot work in the state folder {state}: {why}{which}. Set ARENAD_STATE_DIR to another."
        ) from None


def _check_servable(config: Config) -> None:
    if not (config.listen.is_loopback or config.tls.cert or config.tls.allow_plaintext):
        raise ConfigError(
            f"{config.listen} is not a loopback address, and without TLS the token would cross the network in the "
            "clear. Set tls.cert and tls.key or, on a network that you trust, tls.allow_plaintext: true."
        )
    for key in ("cert", "key", "client_ca"):
        if path := getattr(config.tls, key):
            _check_pem(key, path)
    reserved = {
        "metrics.listen": config.metrics.listen,
        "tvm.listen": config.tvm.listen,
        "tvm.tracker": config.tvm.tracker,
    }
    for key, value in reserved.items():
        if value:
            raise ConfigError(f"{key} is set, but this release has no such service. Set it to null.")


def _check_pem(key: str, path: Path) -> None:
    """gRPC says only that it cannot listen."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read tls.{key}, {path}: {error.strerror}.") from None
    kind = "PRIVATE KEY" if key == "key" else "CERTIFICATE"
    if f"{kind}-----".encode() not in content:
        raise ConfigError(f"tls.{key}, {path}, holds no {kind.lower()} in PEM form.")
    if key == "key" and (b"ENCRYPTED PRIVATE KEY" in content or b",ENCRYPTED" in content):
        raise ConfigError(f"tls.key, {path}, needs a passphrase. Give a copy without one, readable by arenad alone.")
