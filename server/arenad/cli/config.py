"""`arenad config`."""

import json
import sys
from pathlib import Path

from arenad.server.host.config.file import load_config
from arenad.server.host.config.settings import config_schema


def check_file(path: Path) -> None:
    # UTF-8 whatever the locale, since the output is itself a config file.
    sys.stdout.buffer.write(load_config(path).model_dump_json(indent=2).encode() + b"\n")


def print_schema() -> None:
    print(json.dumps(config_schema(), indent=2))
