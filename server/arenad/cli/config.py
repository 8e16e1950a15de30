"""`arenad config`."""

import json
from pathlib import Path

from arenad.server.host.config import Config
from arenad.server.host.configfile import load_config


def check_file(path: Path) -> None:
    print(load_config(path).model_dump_json(indent=2))


def print_schema() -> None:
    print(
        json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}, indent=2)
    )
