"""A folder made by `arenad init`, and the commands that look after it."""

import datetime
import json
import stat
import sys

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from typer.testing import CliRunner

from arenad.cli.app import app
from arenad.server.host.access.certificates import encode_chain, read_chain, read_key
from arenad.server.host.access.places import Places
from arenad.server.host.config.file import load_config
from arenad.shared.bundle import Bundle

NO_TOKEN = {"ARENAD_TOKEN": None}


def arenad(*arguments, status=0, **env):
    """Runs a command in this process, which spares its imports. Returns all that it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"} | env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def assert_private(path):
    if sys.platform != "win32":
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        return
    import win32security as security

    facts = security.GetFileSecurity(
        str(path), security.OWNER_SECURITY_INFORMATION | security.DACL_SECURITY_INFORMATION
    )
    entries = facts.GetSecurityDescriptorDacl()
    allowed = {security.ConvertSidToStringSid(entries.GetAce(index)[2]) for index in range(entries.GetAceCount())}
    assert allowed <= {security.ConvertSidToStringSid(facts.GetSecurityDescriptorOwner()), "S-1-5-18", "S-1-5-32-544"}


class Instance:
    def __init__(self, folder, *options):
        self.places = Places(folder)
        self.said = self.run("init", *options)

    def run(self, *arguments, status=0):
        return arenad(*arguments, "--dir", self.places.folder, status=status)

    def bundle(self, name="client"):
        return Bundle.read(self.places.bundle(name))

    def settings(self, **changes):
        """Its config, for the harness. Free ports stand in for those that `init` chose."""
        written = load_config(self.places.config).model_dump(mode="json", exclude_defaults=True)
        return written | {"listen": "127.0.0.1:0", "metrics": {"listen": "127.0.0.1:0"}, "backends": "cpu"} | changes

    def serve(self, start_daemon, **changes):
        admin = {"token": None, "bundle": self.places.bundle("admin")}
        return start_daemon(self.settings(**changes), env=NO_TOKEN, connect_with=admin)

    def altered_bundle(self, name, **changes):
        path = self.places.bundle(name)
        path.write_text(json.dumps(json.loads(self.places.bundle("client").read_text()) | changes))
        return path

    def redated(self, pem, first_day, last_day):
        """The same certificate from the same CA, but good between those days, counted from today."""
        old, now = x509.load_pem_x509_certificate(pem), datetime.datetime.now(datetime.UTC)
        dates = (now + datetime.timedelta(day) for day in (first_day, last_day))
        draft = x509.CertificateBuilder(
            old.issuer, old.subject, old.public_key(), x509.random_serial_number(), *dates, list(old.extensions)
        )
        return encode_chain(draft.sign(read_key("", self.places.ca_key), hashes.SHA256()))

    def redate(self, first_day, last_day):
        self.places.cert.write_bytes(self.redated(self.places.cert.read_bytes(), first_day, last_day))

    @property
    def certificate(self):
        return read_chain("", self.places.cert)[0]
