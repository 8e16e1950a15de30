"""The daemons of a fleet, and how each is reached."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from arenad.client import ArenadError, Client, ServerUnavailable, connect
from arenad.client._credentials import find_credentials
from arenad.shared.address import Address


@dataclass(frozen=True)
class Member:
    """One daemon of a fleet. The fields before `devices` are `connect`'s arguments, and those after it internal."""

    address: str
    token: str | None = field(default=None, repr=False, kw_only=True)
    bundle: str | Path | None = field(default=None, kw_only=True)
    ca: str | Path | bytes | None = field(default=None, repr=False, kw_only=True)
    cert: str | Path | bytes | None = field(default=None, repr=False, kw_only=True)
    key: str | Path | bytes | None = field(default=None, repr=False, kw_only=True)
    devices: Sequence[str] = field(default=(), kw_only=True)
    """The IDs or UUIDs of those to use. Default: all that fit."""
    otherwise: "Member | None" = field(default=None, kw_only=True)
    """Other credentials, for if these fail."""

    @property
    def is_local(self) -> bool:
        return Address.parse(self.address).is_loopback

    def connect(self) -> Client:
        return self.reach()[0]

    def reach(self) -> tuple[Client, "Member"]:
        """A client, and the member whose credentials worked."""
        try:
            given = connect(
                self.address, token=self.token, bundle=self.bundle, ca=self.ca, cert=self.cert, key=self.key
            )
        except ArenadError as first:
            if not self.otherwise:
                raise
            try:
                return self.otherwise.reach()
            except ArenadError as second:  # A daemon that answered has more to say than a port with nobody on it.
                raise (second if type(first) is ServerUnavailable else first) from None
        return given, self

    def portable(self) -> "Member":
        """With its credentials by value, for a machine that has neither this one's files nor its environment."""
        found = find_credentials(self.address, self.bundle, self.token, self.ca, self.cert, self.key)
        pems = {"ca": found.ca, "cert": found.cert, "key": found.key}
        return dataclasses.replace(self, token=found.token, bundle=None, otherwise=None, **pems)  # type: ignore[arg-type]
