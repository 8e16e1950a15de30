"""`arenad serve`, from a config to a running supervisor."""

import signal
from collections.abc import Callable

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
    state = state_dir()
    try:
        (state / "cache").mkdir(mode=0o700, parents=True, exist_ok=True)
        token = find_token()
        with run_folder(state) as folder:
            supervisor = Supervisor(config, token, folder, state / "cache", log, on_ready)
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: supervisor.stop())
            supervisor.run()
    except OSError as error:
        raise Unavailable(
            f"cannot work in the state folder {state}: {error}. Set ARENAD_STATE_DIR to another."
        ) from None


def _check_servable(config: Config) -> None:
    if not (config.listen.is_loopback or config.tls.cert or config.tls.allow_plaintext):
        raise ConfigError(
            f"{config.listen} is not a loopback address, and without TLS the token would cross the network in the "
            "clear. Set tls.cert and tls.key or, on a network that you trust, tls.allow_plaintext: true."
        )
    reserved = {
        "metrics.listen": config.metrics.listen,
        "tvm.listen": config.tvm.listen,
        "tvm.tracker": config.tvm.tracker,
    }
    for key, value in reserved.items():
        if value:
            raise ConfigError(f"{key} is set, but this release has no such service. Set it to null.")
