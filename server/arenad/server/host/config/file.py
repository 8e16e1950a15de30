"""Reads the config file, and says where it is wrong."""

import difflib
from pathlib import Path

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from arenad.server.host.config.settings import Config, Conflict, Section
from arenad.shared import documents
from arenad.shared.documents import is_null, parse_yaml

_WHAT = "config file"


class ConfigError(Exception):
    pass


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    reader = _Reader(path)
    values = reader.section(parse_yaml(path, read_text(path, _WHAT), _WHAT, ConfigError), Config, ())
    try:
        return Config.model_validate(values, context=path.absolute().parent)
    except ValidationError as error:
        raise ConfigError("\n".join(reader.explain(problem) for problem in error.errors())) from None


def reload_config(path: Path | None) -> Config:
    """A spent pipe, or a file that is still being written, must not be taken for a wish for the defaults."""
    config = Config() if path and path.exists() and not path.is_file() else load_config(path)
    if path and not config.model_fields_set:
        raise ConfigError(f"{path}: this is empty, or not a file. To reload the defaults, write `version: 1` in it.")
    return config


def read_text(path: Path, what: str) -> str:
    return documents.read_text(path, what, ConfigError)


class _Reader:
    """Values stay text until their key says what they are, so YAML's guesses (`off`, `1:30`, `010`) never apply."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[tuple[str, ...], int] = {}

    def section(self, node: yaml.Node | None, model: type[Section], parents: tuple[str, ...]) -> dict[str, object]:
        if node is None or is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            what = ".".join(parents) or "the file"
            keys = ", ".join(model.model_fields)
            raise self._error(node, f"{what} must hold `key: value` lines, with a space after the colon. Keys: {keys}.")
        values: dict[str, object] = {}
        for key_node, value_node in node.value:
            key = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            place = (*parents, key)
            if key not in model.model_fields:
                raise self._error(key_node, _unknown(place))
            if key in values:
                first = self._lines[place]
                raise self._error(key_node, f"{'.'.join(place)!r} is repeated; line {first} has it too. Keep one.")
            self._lines[place] = key_node.start_mark.line + 1
            inner = _section_type(model, key)
            values[key] = self.section(value_node, inner, place) if inner else self._value(value_node, place)
        return values

    def explain(self, problem: ErrorDetails) -> str:
        place = tuple(map(str, problem["loc"]))
        if isinstance(cause := problem.get("ctx", {}).get("error"), Conflict):
            place += (cause.key,)
        while place and place not in self._lines:
            place = place[:-1]
        text = problem["msg"].removeprefix("Value error, ")
        if problem["input"] is None:
            text = "it cannot be empty or null. Write a value, or remove the key to get its default."
        elif problem["type"] != "value_error":
            text = f"{problem['input']!r} is not valid. {text.replace('Input', 'It')}."
        return f"{self._path}:{self._lines.get(place, 1)}: {'.'.join(place)}: {text}"

    def _value(self, node: yaml.Node, place: tuple[str, ...]) -> object:
        if isinstance(node, yaml.ScalarNode):
            return None if is_null(node) else node.value
        if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            return [item.value for item in node.value]
        raise self._error(node, f"{'.'.join(place)} takes a plain value. Put quotes round one that has ': ' or '['.")

    def _error(self, node: yaml.Node, text: str) -> ConfigError:
        return ConfigError(f"{self._path}:{node.start_mark.line + 1}: {text}")


def _section_type(model: type[Section], key: str) -> type[Section] | None:
    kind = model.model_fields[key].annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def _unknown(place: tuple[str, ...]) -> str:
    nearest = _nearest((*place[:-1], *place[-1].split(".")))
    text = f"unknown key {'.'.join(place)!r}. Did you mean {'.'.join(nearest)!r}?"
    if nearest[:-1] == place[:-1]:
        return text
    where = f"indented, under `{nearest[0]}:`" if nearest[1:] else "with no indent"
    return f"{text} Write `{nearest[-1]}:` {where}."


def _nearest(place: tuple[str, ...]) -> tuple[str, ...]:
    """Also finds a key that is spelt right but sits in the wrong section."""
    places: list[tuple[str, ...]] = []
    for key in Config.model_fields:
        inner = _section_type(Config, key)
        places += [(key,), *((key, name) for name in (inner.model_fields if inner else ()))]

    def likeness(other: tuple[str, ...]) -> float:
        spelling = difflib.SequenceMatcher(None, place[-1][:100].lower(), other[-1]).ratio()
        return spelling + (0.15 if other[:-1] == place[:-1] else 0)

    return max(places, key=likeness)
