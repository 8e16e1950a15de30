"""What the service's account can reach, and how it gets to read its files."""

import os
import pwd
import stat
from pathlib import Path

from arenad.server.core.errors import Unavailable
from arenad.server.host.access.places import Places
from arenad.server.host.service.control import Needs

# By the unit's ProtectHome and PrivateTmp.
_HIDDEN = tuple(map(Path, ("/root", "/home", "/run/user", "/tmp", "/var/tmp")))


class Account:
    """It need not exist yet."""

    def __init__(self, name: str, places: Places) -> None:
        self._name = name
        self._folder = places.folder
        self._own_folders = {Places.of_machine().folder, places.folder}

    def why_unreachable(self, path: Path) -> str:
        """Empty if the account can get to it."""
        for route in (path, path.resolve()):
            if hidden := next((folder for folder in _HIDDEN if route.is_relative_to(folder)), None):
                return f"{route} is under {hidden}, which the service's sandbox hides"
            for folder in reversed((route, *route.parents)):
                if folder not in self._own_folders and folder.is_dir() and not self._may(folder, os.X_OK):
                    return f"the account {self._name} may not enter {folder}"
        return ""

    def grant(self, needs: Needs) -> None:
        """Through the account's group, so that the service can read its files but never change them."""
        group = pwd.getpwnam(self._name).pw_gid
        for folder in self._own_folders:
            if folder.is_dir() and not self._may(folder, os.X_OK):
                folder.chmod(folder.stat().st_mode | stat.S_IXGRP | stat.S_IXOTH)
        for path in needs.files:
            facts = path.stat()
            if not stat.S_ISREG(facts.st_mode):
                raise Unavailable(f"{path} is not a file. Correct {needs.config}.")
            if path not in needs.secrets and self._may(path, os.R_OK):
                continue
            # Such as a key that a web server uses too. Taking it over would lock that out.
            shared = facts.st_gid not in (0, group) and facts.st_mode & stat.S_IRGRP
            if not shared or path.resolve().parent == self._folder:
                os.chown(path, -1, group)
                path.chmod(0o640)
            elif not self._may(path, os.R_OK):
                raise Unavailable(
                    f"the account {self._name} cannot read {path}, which is shared with another group. Copy it to "
                    f"{self._folder}, or run `usermod -aG {facts.st_gid} {self._name}` and restart the service."
                )

    def _may(self, path: Path, access: int) -> bool:
        try:
            entry = pwd.getpwnam(self._name)
            user, groups = entry.pw_uid, os.getgrouplist(self._name, entry.pw_gid)
        except KeyError:
            user, groups = -1, []
        facts = path.stat()
        shift = 6 if facts.st_uid == user else 3 if facts.st_gid in groups else 0
        return bool(facts.st_mode >> shift & access)
