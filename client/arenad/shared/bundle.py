"""The one file that a client needs: where a daemon is, how to recognise it, and a token."""

import json
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

from arenad.shared.address import Address
from arenad.shared.text import NotText, decode_document
from arenad.v1.conventions import is_valid_token

_FORMAT = "arenad bundle"
_VERSION = 1
_MOST_BYTES = 1 << 20
_AGAIN = "Copy the file that `arenad init` or `arenad token add` made, unchanged."


@dataclass(frozen=True)
class Bundle:
    """The certificates and the key are PEM."""

    name: str
    address: str
    token: str = field(repr=False)
    ca: str | None = field(default=None, repr=False)
    cert: str | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)

    def encode(self) -> bytes:
        return json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(self)}, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises `ValueError`, which never quotes a secret."""
        try:
            with path.expanduser().open("rb") as file:
                text = decode_document(file.read(_MOST_BYTES))
            values = json.loads(re.sub(r"(?m)^```\w*$", "", text))  # as copied from a chat
        except OSError as error:
            raise ValueError(f"cannot read the bundle {path}: {error.strerror}.") from None
        except NotText as error:
            raise ValueError(f"{path}:{error.line}: this is not a bundle, or {error} {_AGAIN}") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}:{error.lineno}: this is not a bundle, or it is damaged. {_AGAIN}") from None
        except RecursionError:
            values = None
        if not isinstance(values, dict) or values.get("format") != _FORMAT:
            raise ValueError(f"{path} is not a bundle. {_AGAIN}")
        if str(values.get("version")) != str(_VERSION):
            raise ValueError(f"{path} is not a bundle of version {_VERSION}, which this release reads. Upgrade arenad.")
        for known in fields(cls):
            value = values.get(known.name)
            if not (isinstance(value, str) and value.strip()) and (value is not None or known.default is not None):
                raise ValueError(f"the bundle {path} has no valid {known.name!r}. {_AGAIN}")
        bundle = cls(**{known.name: values[known.name] for known in fields(cls) if known.name in values})
        if not is_valid_token(bundle.token):
            raise ValueError(f"the bundle {path} has no valid 'token'. {_AGAIN}")
        if bool(bundle.cert) != bool(bundle.key):
            raise ValueError(f"the bundle {path} has only one of 'cert' and 'key'. {_AGAIN}")
        try:
            Address.parse(bundle.address)
        except ValueError as error:
            raise ValueError(f"in the bundle {path}, {error}") from None
        return bundle
