"""Who may use the daemon: the token, and TLS."""

import datetime
import ipaddress
import json
import stat
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from arenad.client import AuthError, TlsRequired, _credentials, connect
from arenad.server.host.config.file import ConfigError
from arenad.server.host.processes.state import find_token
from arenad.shared.address import Address
from fixtures.harness import ARENAD, TOKEN, WINDOWS, clean_environment
from fixtures.instance import assert_private
from fixtures.kernels import assert_device_works


@pytest.fixture
def own_state(tmp_path, monkeypatch):
    """So that no client in this process finds the user's own token."""
    monkeypatch.setenv("ARENAD_STATE_DIR", str(folder := tmp_path / "state"))
    return folder


@pytest.fixture
def token_file(own_state):
    own_state.mkdir()
    return own_state / "token"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def arenad(*arguments, **env):
    env = clean_environment(**{"ARENAD_TOKEN": TOKEN} | env)
    return subprocess.run([*ARENAD, *arguments], env=env, capture_output=True, text=True, timeout=150)


def test_daemon_makes_a_private_token_that_local_clients_find_and_later_daemons_keep(start_daemon, own_state):
    def start():
        return start_daemon(state=own_state, env={"ARENAD_TOKEN": None}, connect_with={"token": None})

    first = start()
    token = (own_state / "token").read_text().strip()
    assert_private(own_state / "token")
    assert (WINDOWS or mode(own_state) == 0o700) and len(token) >= 32
    assert arenad("status", "--address", first.address, ARENAD_TOKEN=None, ARENAD_STATE_DIR=own_state).returncode == 0
    first.stop()
    assert token not in first.log_file.read_text()
    connect(start().address, token=token, timeout=30).close()


@pytest.mark.linux
def test_token_file_that_others_can_read_is_made_private(token_file):
    token_file.write_bytes(b"\xef\xbb\xbfchosen\r\n")
    token_file.chmod(0o644)
    assert (find_token(), mode(token_file)) == ("chosen", 0o600)


def test_token_variable_wins_and_is_not_written_down(token_file, monkeypatch):
    monkeypatch.setenv("ARENAD_TOKEN", "chosen")
    assert find_token() == "chosen" and not token_file.exists()


@pytest.mark.parametrize("content", ["", "two\nlines", "pässword"])
def test_unusable_token_file_is_refused_by_name(token_file, content):
    token_file.write_bytes(content.encode())
    with pytest.raises(ConfigError, match="token is not a valid token"):
        find_token()


def test_token_file_is_offered_to_loopback_addresses_only(token_file):
    token_file.write_text("local\n")

    def offered(host):
        """Asked below `connect`, so that nothing is sent anywhere."""
        return _credentials.find_token(None, Address(host, 7451))[0]

    assert set(map(offered, ["127.0.0.1", "::1", "localhost"])) == {"local"}
    assert set(map(offered, ["192.0.2.1", "2001:db8::1", "0.0.0.0", "gpu.invalid", "localhost.invalid"])) == {""}


@pytest.mark.parametrize("token", ["wrong", TOKEN[:-1], TOKEN + "x", "pässword", None])
def test_wrong_or_missing_token_is_refused(daemon, own_state, token):
    with pytest.raises(AuthError, match="token") as caught:
        connect(daemon.address, token=token, timeout=30)
    assert not token or token not in str(caught.value)


def test_token_reaches_no_log_and_no_child_process(start_daemon, own_state):
    daemon = start_daemon({"log": {"level": "debug"}})
    with pytest.raises(AuthError):
        connect(daemon.address, token=TOKEN + "x", timeout=30)
    with daemon.client.session("cpu:0") as session:
        session.compile(f"void fresh_{daemon.boot_id}(void) {{}}")  # not in the cache, so a worker starts
    children = daemon.supervisor.children(recursive=True)
    assert any("arenad.server.backends.compiling.worker" in child.cmdline() for child in children)
    for child in children:
        assert TOKEN not in repr((child.environ(), child.cmdline()))
    daemon.stop()
    assert TOKEN not in daemon.log_file.read_text()


@dataclass(frozen=True)
class Identity:
    cert: Path
    key: Path


def issue(folder, name, issuer=None, host="127.0.0.1", passphrase=None):
    """A CA's own certificate, if there is no issuer."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer = serialization.load_pem_private_key(issuer.key.read_bytes(), None) if issuer else key
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(x509.load_pem_x509_certificate(issuer.cert.read_bytes()).subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + day)
        .add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))]), critical=False)
    )
    made, pem = Identity(folder / f"{name}.pem", folder / f"{name}.key"), serialization.Encoding.PEM
    protection = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    made.cert.write_bytes(builder.sign(signer, hashes.SHA256()).public_bytes(pem))
    made.key.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, protection))
    return made


@pytest.fixture
def ca(tmp_path):
    return issue(tmp_path, "ca")


def tls(identity, **more):
    return {"tls": {"cert": str(identity.cert), "key": str(identity.key), **more}}


def test_tls_serves_only_clients_that_trust_its_ca_and_have_the_token(start_daemon, tmp_path, ca):
    daemon = start_daemon(tls(issue(tmp_path, "server", ca)), connect_with={"ca": ca.cert})
    with pytest.raises(TlsRequired):
        connect(daemon.address, token=TOKEN, timeout=30)
    with pytest.raises(AuthError, match=r"TLS .* not signed by the CA"):
        connect(daemon.address, token=TOKEN, ca=issue(tmp_path, "other").cert, timeout=30)
    with pytest.raises(AuthError, match="token"):
        connect(daemon.address, token="wrong", ca=ca.cert.read_bytes(), timeout=30)
    without_tls = arenad("status", "--address", daemon.address)
    assert without_tls.returncode == 1 and "--ca" in without_tls.stderr
    assert_device_works(daemon.client, "cpu:0")


def test_certificate_for_another_host_is_refused(start_daemon, tmp_path, ca):
    with pytest.raises(AuthError, match=r"TLS .* not for the host name"):
        start_daemon(tls(issue(tmp_path, "server", ca, host="127.0.0.2")), connect_with={"ca": ca.cert})


def test_tls_client_of_a_plain_daemon_is_told_so(daemon, ca):
    with pytest.raises(AuthError, match=r"plain text.* that the daemon uses TLS"):
        connect(daemon.address, token=TOKEN, ca=ca.cert, timeout=30)


def test_mutual_tls_serves_only_clients_of_its_ca(start_daemon, tmp_path, ca):
    member, stranger = issue(tmp_path, "member", ca), issue(tmp_path, "stranger", issue(tmp_path, "other"))
    settings = tls(issue(tmp_path, "server", ca), client_ca=str(ca.cert))
    daemon = start_daemon(settings, connect_with={"ca": ca.cert, **vars(member)})
    for offer, words in (({}, "needs a client certificate"), (vars(stranger), "refused this client's certificate")):
        with pytest.raises(AuthError, match=words):
            connect(daemon.address, token=TOKEN, ca=ca.cert, timeout=30, **offer)
    assert_device_works(daemon.client, "cpu:0")
    status = arenad("status", "--address", daemon.address, "--ca", ca.cert, "--cert", member.cert, "--key", member.key)
    assert daemon.boot_id in status.stdout


@pytest.mark.parametrize(("fault", "status", "words"), [("foreign", 1, "belong together"), ("locked", 2, "passphrase")])
def test_unusable_private_key_is_a_clear_error(tmp_path, state, ca, fault, status, words):
    server = issue(tmp_path, "server", ca, passphrase=b"secret")
    settings = tls(server if fault == "locked" else Identity(server.cert, ca.key))
    (config := tmp_path / "arenad.yaml").write_text(json.dumps({"listen": "127.0.0.1:0", "backends": "cpu"} | settings))
    serve = arenad("serve", "--config", config, ARENAD_STATE_DIR=state)
    assert serve.returncode == status and words in serve.stderr and "Traceback" not in serve.stderr
