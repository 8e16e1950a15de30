"""Reads the config again, and decides how much of it a running daemon can take."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from arenad.server.core.errors import Unavailable
from arenad.server.host.access.credentials import read_access
from arenad.server.host.config.file import ConfigError
from arenad.server.host.config.settings import Config, Section
from arenad.server.host.observing.logs import Logs
from arenad.server.host.processes.launcher import Launcher
from arenad.server.host.processes.messages import Settings

# A section stands for all of its keys.
_FIXED: tuple[str, ...] = (
    "listen",
    "backends",
    "devices",
    "guard",
    "limits.connections",
    "timeouts.keepalive",
    "audit",
    "log.format",
    "log.file",
    "metrics",
    "tvm",
)


def reread(running: Settings, read: Callable[[], Config], logs: Logs, launcher: Launcher) -> Settings:
    """The settings from now on: `running` itself if the new ones are refused. Nothing is taken from a bad config."""
    try:
        settings, waiting = _merge(running, read())
    except (ConfigError, Unavailable, OSError) as error:
        logs.log.error("reload_refused", why=str(error), action="the old config stays")
        launcher.refused(str(error))
        return running
    except Exception as error:  # A bug here must not cost the sessions.
        logs.log.error("reload_refused", why=repr(error), action="the old config stays", exc_info=error)
        launcher.refused(repr(error))
        return running
    if waiting:
        logs.log.warning("reload_needs_restart", keys=waiting, action="they keep their old values until then")
    logs.reconfigure(settings.config.log)
    launcher.reloading(waiting)
    return settings


def differences(old: Section, new: Section) -> list[str]:
    keys = []
    for key, value in new:
        if isinstance(value, Section):
            keys += [f"{key}.{inner}" for inner in differences(getattr(old, key), value)]
        elif value != getattr(old, key):
            keys.append(key)
    return keys


def _merge(running: Settings, wanted: Config) -> tuple[Settings, list[str]]:
    old, access, fixed = running.config, read_access(wanted), _FIXED
    held, offered = running.access.certificates, access.certificates
    # A listening socket stays plain, TLS or mutual TLS.
    if bool(held) != bool(offered):
        access, fixed = replace(access, certificates=held), (*_FIXED, "tls")
    elif held and offered:
        if offered.chain != held.chain and offered.days_left() < 0:
            raise ConfigError(f"tls.cert, {wanted.tls.cert}, expired on {offered.expires:%Y-%m-%d}. Renew it.")
        if bool(held.client_ca) != bool(offered.client_ca):
            certificates = replace(offered, client_ca=held.client_ca)
            access, fixed = replace(access, certificates=certificates), (*_FIXED, "tls.client_ca")
    waiting = [key for key in differences(old, wanted) if key in fixed or key.partition(".")[0] in fixed]
    for key in waiting:
        wanted = _restore(wanted, old, key)
    return Settings(wanted, access), waiting


def _restore(new: Any, old: Any, key: str) -> Any:
    name, _, inner = key.partition(".")
    value = _restore(getattr(new, name), getattr(old, name), inner) if inner else getattr(old, name)
    return new.model_copy(update={name: value})
