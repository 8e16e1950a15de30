"""`arenad init`, `token` and `cert`, and the files that they make."""

import codecs
import json
import os
import ssl
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from arenad.client import AuthError, InvalidArgument, connect
from arenad.client._credentials import find_credentials
from arenad.server import system
from arenad.server.frontends.grpc.gate import digest
from arenad.server.host.access.authority import hosts_of
from arenad.server.host.access.certificates import read_certificates
from arenad.server.host.access.instance import Setup
from arenad.server.host.access.places import Places
from arenad.server.host.access.tokens import read_tokens
from arenad.server.host.config.file import ConfigError, load_config
from arenad.shared.bundle import Bundle
from fixtures.instance import Instance, arenad, assert_private

SECRETS = ["ca.key", "server.key", "tokens.yaml", "admin.bundle", "client.bundle"]
WAYS_TO_SAVE = {
    "bom-crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "indented": lambda text: textwrap.indent(text, "  ").encode(),
    "double-spaced": lambda text: text.replace("\n", " \n\n").encode(),
}


@pytest.fixture
def instance(tmp_path):
    return Instance(tmp_path / "Zoë's config", "--host", "GPU1.example.org", "--host", "192.0.2.7")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_init_makes_a_config_for_the_network_and_a_bundle_that_fits_it(instance):
    places, bundle = instance.places, instance.bundle()
    config = load_config(places.config)
    assert (str(config.listen), str(config.metrics.listen)) == ("0.0.0.0:7451", "127.0.0.1:9451")
    assert read_certificates(config.tls).client_ca is None
    assert hosts_of(instance.certificate) == ["gpu1.example.org", "192.0.2.7", "localhost", "127.0.0.1", "::1"]
    assert (bundle.address, bundle.ca) == ("gpu1.example.org:7451", places.ca.read_text())
    assert instance.bundle("admin").address == "127.0.0.1:7451"
    assert read_tokens(config.auth.tokens) == {
        name: digest(instance.bundle(name).token) for name in ("admin", "client")
    }


def test_certificate_passes_the_strict_checks_of_another_tls_library(instance):
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cafile=instance.places.ca)
    server.load_cert_chain(instance.places.cert, instance.places.key)
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname="gpu1.example.org"), server.wrap_bio(up, down, server_side=True)
    for end in ends:
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    ends[0].do_handshake()


def test_without_a_host_the_daemon_stays_on_loopback(tmp_path):
    instance = Instance(tmp_path)
    assert str(load_config(instance.places.config).listen) == instance.bundle().address == "127.0.0.1:7451"
    assert "--host" in instance.said


def test_secrets_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        instance = Instance(tmp_path / "new")
        instance.run("token", "add", "alice", "--out", tmp_path / "for alice")
    finally:
        os.umask(before)
    for path in (tmp_path / "for alice", *(instance.places.folder / name for name in SECRETS)):
        assert_private(path)


def test_token_is_in_its_bundle_and_nowhere_else(instance):
    token = instance.bundle().token
    assert [name for name, data in contents(instance.places.folder).items() if token.encode() in data] == [
        "client.bundle"
    ]
    shown = instance.said + arenad("config", "check", instance.places.config) + instance.run("token", "list")
    assert token not in shown + repr(instance.bundle())


def test_init_again_changes_nothing_and_says_what_it_could_not_do(instance):
    instance.run("token", "remove", "client")
    before = contents(instance.places.folder)
    assert "nothing changed" in instance.run("init")
    said = instance.run("init", "--host", "other.example.org", "--port", 7500, "--mutual")
    assert "Change listen, tls.client_ca" in said and "--host other.example.org`" in said
    assert contents(instance.places.folder) == before


@pytest.mark.parametrize("lost", ["arenad.yaml", "server.pem", "tokens.yaml"])
def test_init_again_makes_what_is_missing_and_bundles_stay_good(instance, lost):
    before = contents(instance.places.folder)
    (instance.places.folder / lost).unlink()
    instance.run("init", "--host", "gpu1.example.org")
    assert contents(instance.places.folder) | {lost: before[lost]} == before
    assert read_certificates(load_config(instance.places.config).tls)
    assert read_tokens(instance.places.tokens)["client"] == digest(instance.bundle().token)


def test_init_over_a_plain_config_says_how_to_secure_it_and_then_makes_the_bundles(tmp_path):
    (config := tmp_path / "arenad.yaml").write_text("listen: 0.0.0.0:7451\ntls: {allow_plaintext: true}\n")
    said = arenad("init", "--dir", tmp_path, "--host", "gpu1.example.org")
    assert "not secured yet. Set tls.cert to" in said and "auth.tokens" in said and "firewall" not in said
    places = Places.find(None, tmp_path)
    tls = f"tls: {{cert: {places.cert.name}, key: {places.key.name}}}"
    config.write_text(f"listen: 0.0.0.0:7451\n{tls}\nauth: {{tokens: {places.tokens.name}}}\n")
    assert "client.bundle" in arenad("init", "--dir", tmp_path, "--host", "gpu1.example.org")


def test_instances_get_folders_and_ports_of_their_own(instance):
    instance.run("init", "--instance", "gpu1", "--device", "cuda:1")
    config = load_config(instance.places.folder / "gpu1" / "arenad.yaml")
    assert (config.listen.port, config.metrics.listen.port, config.devices) == (7452, 9452, ["cuda:1"])
    assert "port 7452 is taken" in instance.run("init", "--instance", "gpu2", "--port", 7452, status=2)


def test_default_folder_is_the_machines_for_an_administrator_only(monkeypatch):
    monkeypatch.setattr(system, "is_administrator", lambda: True)
    assert Places.find("gpu0").config == system.machine_config_root() / "arenad" / "gpu0" / "arenad.yaml"
    monkeypatch.setattr(system, "is_administrator", lambda: False)
    assert not Places.find().folder.is_relative_to(system.machine_config_root())


@pytest.mark.parametrize(
    "options",
    [
        *(["--host", host] for host in ("", "gpu1:7451", "https://gpu1", "two words", "0.0.0.0", "192.0.2.999", "*.x")),
        ["--instance", "../up"],
        ["--device", ""],
        ["--port", "7451", "--metrics-port", "7451"],
    ],
    ids=" ".join,
)
def test_wrong_option_is_refused_before_anything_is_made(tmp_path, options):
    assert arenad("init", "--dir", tmp_path / "new", *options, status=2).startswith("arenad: ")
    assert not list(tmp_path.iterdir())


def test_folder_that_cannot_be_used_is_a_clear_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert "a file is in the way" in arenad("init", "--dir", tmp_path / "file", status=1)
    assert "Run `arenad init`" in arenad("token", "add", "alice", "--dir", tmp_path, status=2)
    monkeypatch.setattr(system, "is_foreign", lambda path: True)
    assert "belongs to another account" in arenad("init", "--dir", tmp_path, status=1)


def test_tokens_are_added_and_removed_in_the_same_file(instance):
    identity = instance.places.tokens.stat().st_ino  # so it keeps what lets the service read it
    instance.run("token", "add", "007")
    assert read_tokens(instance.places.tokens)["007"] == digest(instance.bundle("007").token)
    instance.run("token", "remove", "client")
    assert instance.run("token", "list").split() == ["admin", "007"]
    assert not instance.places.bundle("client").exists() and instance.places.tokens.stat().st_ino == identity
    assert "already a token" in instance.run("token", "add", "Admin", status=2)
    assert "cannot name a token" in instance.run("token", "add", "../x", status=2)
    assert "in the way" in instance.run("token", "add", "bob", "--out", instance.places.ca, status=2)
    assert "There are: admin, 007" in instance.run("token", "remove", "bob", status=2)


def test_tokens_that_are_added_at_once_are_all_kept(instance):
    names = [f"user{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: Setup(instance.places).add_token(name, None), names))
    assert set(read_tokens(instance.places.tokens)) == {"admin", "client", *names}


def test_certificate_of_another_ca_is_left_alone_and_its_bundles_name_that_ca(instance, tmp_path):
    own = Instance(tmp_path / "own", "--host", "gpu9.example.org").places
    config = instance.places.config
    config.write_text(
        json.dumps(instance.settings(listen="0.0.0.0:7451", tls={"cert": str(own.cert), "key": str(own.key)}))
    )
    instance.places.ca.write_bytes(own.ca.read_bytes())
    assert "is not the key of" in instance.run("token", "add", "alice", status=2)
    instance.places.ca_key.unlink()
    instance.run("token", "add", "alice")
    bundle = instance.bundle("alice")
    assert (bundle.address, bundle.ca, bundle.cert) == ("gpu9.example.org:7451", own.ca.read_text(), None)
    assert "its own CA" in instance.run("cert", "renew", status=2)


def test_renewal_keeps_the_ca_the_key_and_the_hosts(instance):
    instance.redate(-9, -1)
    before, hosts = contents(instance.places.folder), hosts_of(instance.certificate)
    instance.run("cert", "renew", "--host", "gpu2.example.org", "--days", 10)
    assert contents(instance.places.folder) | {"server.pem": before["server.pem"]} == before
    assert set(hosts_of(instance.certificate)) == {"gpu2.example.org", *hosts}
    assert round(read_certificates(load_config(instance.places.config).tls).days_left()) == 10


@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=WAYS_TO_SAVE)
def test_files_read_the_same_however_they_were_saved(instance, save):
    places, tls = instance.places, load_config(instance.places.config).tls

    def read():
        client = find_credentials("127.0.0.1:1", None, "token", places.ca, places.cert, places.key)
        return instance.bundle(), read_tokens(places.tokens), read_certificates(tls), client

    before = read()
    for path in (places.bundle("client"), places.tokens, places.cert, places.key, places.ca):
        path.write_bytes(save(path.read_text()))
    assert read() == before


def test_text_round_a_certificate_may_be_in_any_encoding(instance):
    cert, tls = instance.places.cert, load_config(instance.places.config).tls
    before = read_certificates(tls)
    cert.write_bytes("friendlyName: Zoë\n".encode("latin-1") + cert.read_bytes())
    assert read_certificates(tls) == before


def test_bundle_that_does_not_decode_names_the_cause(instance):
    path = instance.places.bundle("client")
    path.write_bytes(path.read_text().encode("utf-16-le"))
    with pytest.raises(ValueError, match="UTF-16 with no byte order mark"):
        Bundle.read(path)


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("", 1, "`NAME: TOKEN`"),
        ("SECRET-SECRET-SECRET\n", 1, "`NAME: TOKEN`"),
        ("tokens:\nalice: SECRET-SECRET-SECRET\n", 2, "indented"),
        ("tokens:\n  - SECRET-SECRET-SECRET\n", 2, "`NAME: TOKEN`"),
        ("version: 2\ntokens:\n", 1, "Upgrade"),
        ("tokens:\n  alice: SECRET\n", 2, "16 or more"),
        ("tokens:\n  alice:\n", 2, "16 or more"),
        ("tokens:\n  alice: *SECRET-SECRET-SECRET\n", 2, "quotes"),
        ("tokens:\n  alice: sha256:SECRET-SECRET-SECRET\n", 2, "64 hexadecimal"),
        ("tokens:\n  SECRET SECRET: alice\n", 2, "cannot name"),
        ("tokens:\n  a: SECRET-SECRET-SECRET\n  a: SECRET-SECRET-SECRET2\n", 3, "same name"),
        ("tokens:\n  a: SECRET-SECRET-SECRET\n  b: SECRET-SECRET-SECRET\n", 3, "same token"),
    ],
)
def test_wrong_tokens_file_names_the_line_and_quotes_no_secret(tmp_path, content, line, words):
    (file := tmp_path / "tokens.yaml").write_text(content)
    with pytest.raises(ConfigError) as caught:
        read_tokens(file)
    assert str(caught.value).startswith(f"{file}:{line}: ") and words in str(caught.value)
    assert "SECRET" not in str(caught.value).removeprefix(str(file))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "Upgrade"),
        ({"format": None}, "not a bundle"),
        ({"token": None}, "no valid 'token'"),
        ({"token": "two\nlines"}, "no valid 'token'"),
        ({"ca": 7}, "no valid 'ca'"),
        ({"ca": "lost"}, "no certificate"),
        ({"address": "gpu1"}, "HOST:PORT"),
    ],
)
def test_wrong_bundle_is_refused_by_name(instance, changes, words):
    path = instance.altered_bundle("altered", **changes)
    with pytest.raises(AuthError, match=words) as caught:
        find_credentials(None, path, None, None, None, None)
    assert str(path) in str(caught.value) and instance.bundle().token not in str(caught.value)


def test_what_is_no_bundle_is_refused_without_being_quoted(instance, tmp_path):
    text = instance.places.bundle("client").read_text()
    (tmp_path / "cut").write_text(text[:-200])
    for wrong in (tmp_path / "cut", tmp_path / "missing", tmp_path, instance.places.ca, text, json.loads(text)):
        with pytest.raises((AuthError, InvalidArgument), match="bundle") as caught:
            connect("127.0.0.1:0", bundle=wrong)
        assert instance.bundle().token not in str(caught.value)


def test_arguments_come_before_the_bundle_and_the_bundle_before_the_environment(instance, monkeypatch):
    def found(address=None, token=None):
        credentials = find_credentials(address, None, token, None, None, None)
        return str(credentials.address), credentials.token, credentials.secure

    monkeypatch.setenv("ARENAD_BUNDLE", str(instance.places.bundle("client")))
    monkeypatch.setenv("ARENAD_TOKEN", "other")
    monkeypatch.setenv("ARENAD_ADDRESS", "127.0.0.1:2")
    bundle = instance.bundle()
    assert found() == (bundle.address, bundle.token, True)
    assert found("127.0.0.1:1") == ("127.0.0.1:1", bundle.token, True)
    assert found(token="own") == ("127.0.0.1:2", "own", False)


def test_bundle_from_a_later_release_may_have_more_keys(instance):
    assert Bundle.read(instance.altered_bundle("later", colour="blue")) == instance.bundle()
