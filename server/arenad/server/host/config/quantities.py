"""The types of config values: sizes, durations, counts and addresses."""

import ipaddress
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, PlainValidator, ValidationInfo, WithJsonSchema

from arenad.server.core.policy import Share
from arenad.shared.address import Address

_NUMBER = r"\+?((?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_QUANTITY = re.compile(_NUMBER + "([a-zµ%]*)", re.ASCII | re.IGNORECASE)
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _split(value: object) -> tuple[float, str]:
    """NaN if it is no quantity."""
    found = _QUANTITY.fullmatch(str(value).strip()) if isinstance(value, str | int | float) else None
    number = float(found[1].replace("_", "")) if found else math.nan
    return (number, found[2].lower()) if found and number < 1e18 else (math.nan, "")


def _size(value: object, *, examples: str = "512MiB or 2 GB") -> int:
    number, unit = _split(value)
    # Nobody means a byte and a half: the unit is missing.
    if unit not in _BYTES or not number * _BYTES[unit] >= 1 or (_BYTES[unit] == 1 and not number.is_integer()):
        raise ValueError(f"{value!r} is not a size. Write a whole number of bytes above 0, or one such as {examples}.")
    return round(number * _BYTES[unit])


def _memory(value: object) -> int | Share:
    number, unit = _split(value)
    if unit != "%":
        return _size(value, examples="512MiB, 2 GB or 50%")
    if not 0 < number <= 100:
        raise ValueError(f"{value!r} is not a share of the device. Write more than 0% and at most 100%.")
    return Share(number)


def _pause(value: object) -> float:
    number, unit = _split(value)
    if unit not in _SECONDS or math.isnan(number):
        raise ValueError(
            f"{value!r} is not a duration. Write a number of seconds, or one such as 250ms, 10s, 5m or 2h."
        )
    return float(f"{number * _SECONDS[unit]:.12g}")


def _duration(value: object) -> float:
    if not (seconds := _pause(value)):
        raise ValueError(f"{value!r} leaves no time at all. Write a duration above 0, or null for no limit.")
    return seconds


def _count(value: object) -> int:
    number, unit = _split(value)
    if unit or not (number >= 1 and number.is_integer()):
        raise ValueError(f"{value!r} is not a count. Write a whole number, 1 or more, or null for no limit.")
    return int(number)


def _address(value: object) -> Address:
    return value if isinstance(value, Address) else Address.parse(str(value))


def _network(value: object) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(str(value).strip(), strict=False)
    except ValueError:
        raise ValueError(f"{value!r} is not a network. Write one such as 10.0.0.0/24, or one IP address.") from None


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    if not path.name or "\0" in str(path):
        raise ValueError("this is not a file's name. Write one, or null for none.")
    folder: Path = info.context or Path.cwd()
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"there is no home folder for {path.parts[0]}.") from None


def _quantity(example: str, units: Iterable[str]) -> WithJsonSchema:
    # A schema's patterns have no flag to ignore case.
    spellings = ("".join(f"[{c}{c.upper()}]" if "a" <= c <= "z" else c for c in unit) for unit in units if unit)
    pattern = f"^{_NUMBER}({'|'.join(spellings)})?$"
    return WithJsonSchema({"type": ["number", "string"], "minimum": 0, "pattern": pattern, "examples": [example]})


def _show_memory(amount: int | Share) -> int | str:
    return f"{amount.percent:.15g}%" if isinstance(amount, Share) else amount


def _show_address(address: Address) -> str:
    return str(address)


Size = Annotated[int, BeforeValidator(_size), _quantity("512MiB", _BYTES)]
Memory = Annotated[
    int | Share, PlainValidator(_memory), PlainSerializer(_show_memory), _quantity("50%", [*_BYTES, "%"])
]
Duration = Annotated[float, BeforeValidator(_duration), _quantity("10s", _SECONDS)]
Pause = Annotated[float, BeforeValidator(_pause), _quantity("5s", _SECONDS)]
Count = Annotated[int, BeforeValidator(_count), WithJsonSchema({"type": "integer", "minimum": 1})]
HostPort = Annotated[
    Address, PlainValidator(_address), PlainSerializer(_show_address), WithJsonSchema({"type": "string"})
]
Network = Annotated[
    ipaddress.IPv4Network | ipaddress.IPv6Network,
    PlainValidator(_network),
    PlainSerializer(str, str),
    WithJsonSchema({"type": "string"}),
]
File = Annotated[Path, AfterValidator(_beside_config)]
