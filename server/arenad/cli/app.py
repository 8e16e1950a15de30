"""The commands and their options."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from arenad.cli.exits import exit_on, reporting_errors, require_linux

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
config_app = typer.Typer(no_args_is_help=True, help="Check a config file, or print its schema.")
app.add_typer(config_app, name="config")

ConfigOption = Annotated[
    Path | None, typer.Option("--config", envvar="ARENAD_CONFIG", metavar="FILE", help="The YAML config file.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _pem_option(what: str) -> Any:
    return typer.Option(metavar="FILE", exists=True, dir_okay=False, help=what)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"arenad {version('arenad')}")
        raise typer.Exit


@app.callback()
def arenad(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Lends this machine's GPUs and CPUs to autotuners, and takes everything back however a session ends."""


@app.command()
def serve(
    config: ConfigOption = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Overrides `listen` in the config.")] = None,
) -> None:
    """Run the daemon in the foreground, until SIGTERM or Ctrl-C."""
    require_linux()
    for number in (signal.SIGTERM, signal.SIGINT):
        exit_on(number, 0)  # until the supervisor takes them over
    from arenad.cli.serve import run

    with reporting_errors():
        run(config, listen)


@app.command()
def status(
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: ARENAD_ADDRESS, or else 127.0.0.1:7451.")
    ] = None,
    as_json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    ca: Annotated[Path | None, _pem_option("The daemon's CA, for TLS.")] = None,
    cert: Annotated[Path | None, _pem_option("This client's certificate.")] = None,
    key: Annotated[Path | None, _pem_option("Its private key.")] = None,
) -> None:
    """Show a daemon's devices, its sessions and what each holds."""
    from arenad.cli.status import run

    with reporting_errors():
        run(address, as_json, watch, ca, cert, key)


@app.command(short_help="Show which back ends work, and test each device.")
def doctor(
    config: ConfigOption = None,
    as_json: JsonOption = False,
    destructive: Annotated[
        bool, typer.Option("--destructive", help="Add an endless and a crashing kernel. This can reset a GPU.")
    ] = False,
) -> None:
    """Show which back ends work, and prove stop and release on each device."""
    require_linux()
    from arenad.cli.doctor import run

    with reporting_errors():
        run(config, as_json, destructive)


@app.command(short_help="Tune a matrix multiply on a private daemon.")
def demo() -> None:
    """Tune a matrix multiply on a private daemon, bad candidates included."""
    require_linux()
    from arenad.cli.demo.command import run

    with reporting_errors():
        run()


@config_app.command()
def check(file: Annotated[Path, typer.Argument(envvar="ARENAD_CONFIG", metavar="FILE")]) -> None:
    """Print a config file's effective settings as JSON."""
    from arenad.cli.config import check_file

    with reporting_errors():
        check_file(file)


@config_app.command()
def schema() -> None:
    """Print the config file's JSON Schema."""
    from arenad.cli.config import print_schema

    print_schema()
