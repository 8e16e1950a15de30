"""`arenad config`."""

import json
import sys
from pathlib import Path

from arenad.server.host.config import config_schema
from arenad.server.host.configfile import load_config


def check_file(path: Path) -> None:
    # UTF-8 whatever the locale, since the output is itself a config file.
    sys.stdout.buffer.write(load_config(path).model_dump_json(indent=2).encode() + b"\n")


def print_schema() -> None:
    print(json.dumps(config_schema(), indent=2))
