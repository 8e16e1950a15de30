"""The config file: what it means, and what a wrong one says."""

import codecs
import json
import re
import subprocess

import jsonschema
import pytest
import yaml

from arenad.server.host.config.file import ConfigError, load_config
from fixtures.harness import ARENAD, ROOT, clean_environment

EXAMPLE = ROOT / "deploy" / "arenad.yaml"
SAMPLE = """\
# Für den Prüfstand
listen: "[::1]:7500"
backends: [opencl, cpu]
devices:
  - opencl:0
guard: off
limits:
  sessions: 8
  device_memory: 33.3333333%
  session_memory: 1.5 GiB
  source_size: 2mb
  modules: null
timeouts:
  launch: 250ms
  grace: 0
  compile: 90
  idle: null
tls:
log:
  level: warning
  file: café.log
tvm:
  key:
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "arenad.yaml"


@pytest.fixture
def load(file):
    def load(content):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(file).model_dump(mode="json")

    return load


@pytest.fixture
def complaint(load):
    def complaint(content):
        with pytest.raises(ConfigError) as caught:
            load(content)
        return str(caught.value)

    return complaint


def defaults():
    return load_config(None).model_dump(mode="json")


def flatten(settings):
    flat = {}
    for key, value in settings.items():
        flat |= {f"{key}.{name}": inner for name, inner in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def setting(key, value):
    section, _, name = key.rpartition(".")
    return f"{section}:\n  {name}: {value}\n" if section else f"\n{name}: {value}\n"  # on line 2 either way


def config(*arguments, **env):
    command = [*ARENAD, "config", *arguments]
    return subprocess.run(command, env=clean_environment(**env), capture_output=True, encoding="utf-8", timeout=60)


def test_defaults_are_the_published_ones():
    published = {
        "listen": "127.0.0.1:7451",
        "backends": "auto",
        "devices": "all",
        "guard": "auto",
        "limits": {"sessions": 64, "device_memory": "80%", "session_memory": "50%", "session_modules": 256},
        "timeouts": {"launch": 10, "launch_max": 600, "grace": 5, "compile": 120, "idle": 900, "session": None},
        "tls": {"cert": None, "key": None, "client_ca": None},
        "log": {"level": "info", "format": "auto", "file": None},
        "metrics": {"listen": None},
        "tvm": {"listen": None, "key": "", "tracker": None},
    }
    assert flatten(published).items() <= flatten(defaults()).items()


def test_example_has_every_key_at_its_default():
    assert load_config(EXAMPLE) == load_config(None)
    assert flatten(yaml.safe_load(EXAMPLE.read_text())).keys() == flatten(defaults()).keys()


def test_docs_list_every_key_with_its_default(load):
    page = (ROOT / "docs" / "configuration.md").read_text()
    rows = dict(re.findall(r"^\| `([a-z_.]+)` \| `([^`]+)` \|", page, re.MULTILINE))
    assert rows.keys() == flatten(defaults()).keys()
    for key, value in rows.items():
        assert load(setting(key, value)) == defaults(), key


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("limits.session_memory", "512MiB", 512 << 20),
        ("limits.session_memory", "2 GB", 2_000_000_000),
        ("limits.session_memory", "1.5gib", 3 << 29),
        ("limits.session_memory", "4096", 4096),
        ("limits.session_memory", "1e6", 1_000_000),
        ("limits.session_memory", "12.5 %", "12.5%"),
        ("limits.session_memory", "null", None),
        ("limits.sessions", "1_000", 1000),
        ("limits.sessions", "010", 10),
        ("limits.sessions", "~", None),
        ("timeouts.idle", "250ms", 0.25),
        ("timeouts.idle", "5m", 300),
        ("timeouts.idle", "1.5 h", 5400),
        ("timeouts.idle", "2", 2),
        ("timeouts.idle", '"0.5"', 0.5),
        ("timeouts.idle", "null", None),
        ("timeouts.grace", "0", 0),
        ("guard", "off", "off"),
        ("guard", "false", "off"),
        ("backends", "cpu", ["cpu"]),
        ("backends", "OpenCL, cpu", ["opencl", "cpu"]),
        ("devices", "[cpu:0, cpu:0]", ["cpu:0"]),
        ("log.level", "DEBUG", "debug"),
        ("tls.allow_plaintext", "yes", True),
    ],
)
def test_value_means_what_it_says_and_changes_nothing_else(load, key, written, meant):
    assert flatten(load(setting(key, written))) == flatten(defaults()) | {key: meant}


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "{}", "limits:\ntimeouts: {}\ntls: null\n", "\ufeff"])
def test_empty_file_or_section_means_the_defaults(load, content):
    assert load(content) == defaults()


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(codecs.BOM_UTF8 + SAMPLE.encode(), id="bom"),
        pytest.param(SAMPLE.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(SAMPLE.replace("\n", "\r\n").encode("utf-16"), id="utf-16"),
        pytest.param(codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(SAMPLE.encode() + b"\x1a", id="ctrl-z"),
        pytest.param(SAMPLE.replace(" ", "\xa0").encode(), id="no-break-spaces"),
        pytest.param(SAMPLE.replace("\n", " \t\n").encode(), id="trailing-blanks"),
    ],
)
def test_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load(SAMPLE) != defaults()


def test_relative_path_starts_at_the_files_folder(load, file):
    assert load(SAMPLE)["log"]["file"] == str(file.parent / "café.log")


def test_launch_max_below_the_default_launch_lowers_it(load):
    timeouts = load("timeouts:\n  launch_max: 2s\n")["timeouts"]
    assert (timeouts["launch"], timeouts["launch_max"]) == (2, 2)


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("guard: off\nlisen: localhost:1\n", 2, "unknown key 'lisen'. Did you mean 'listen'?"),
        ("limits:\n\n  session_memroy: 1GB\n", 3, "Did you mean 'limits.session_memory'?"),
        ("timeout:\n  launch: 1\n", 1, "Did you mean 'timeouts'?"),
        ("limits:\nsessions: 3\n", 2, "Did you mean 'limits.sessions'? Write `sessions:` indented, under `limits:`"),
        ("limits:\n  idle: 3\n", 2, "Did you mean 'timeouts.idle'?"),
        ("log:\n  guard: off\n", 2, "Did you mean 'guard'? Write `guard:` with no indent"),
        ("limits.sessions: 3\n", 1, "Write `sessions:` indented, under `limits:`"),
        ("guard: off\n\nguard: auto\n", 3, "'guard' is repeated; line 1"),
        ("limits:\n  sessions: 1\n  sessions: 2\n", 3, "'limits.sessions' is repeated; line 2"),
        ("log:\ntls:\nlog:\n", 3, "'log' is repeated; line 1"),
        ("timeouts:\n  launch_max: 5\n  launch: 6\n", 3, "timeouts.launch: 6 s is above launch_max (5 s)"),
        ("tls:\n  client_ca: ca.pem\n", 2, "tls.client_ca: TLS needs both cert and key"),
        ("limits:\n\tsessions: 1\n", 2, "not tabs"),
        ("listen: [::1]:7451\n", 1, "Put quotes round"),
        ("```yaml\nguard: off\n```\n", 1, "Remove the ```"),
        ("limits:\n  sessions:3\n", 2, "a space after the colon"),
        ("- guard\n", 1, "`key: value` lines"),
        ("guard: off\n---\nguard: auto\n", 2, "not valid YAML"),
        ("guard: off\n\x01\n", 2, "control character"),
        ("guard: off\n# café\n".encode("latin-1"), 2, "Windows-1252 or Latin-1. Save it as UTF-8"),
        ("guard: off\n".encode("utf-16-le"), 1, "UTF-16 with no byte order mark. Save it as UTF-8"),
        ("guard: off\n".encode("utf-32"), 1, "UTF-32"),
        ("guard: off\r\n\r\nlisen: 1\r\n".encode("utf-16"), 3, "'listen'"),
    ],
)
def test_wrong_key_or_layout_names_the_file_the_line_and_the_cure(complaint, file, content, line, words):
    text = complaint(content)
    assert text.startswith(f"{file}:{line}: ") and words in text


@pytest.mark.parametrize(
    ("key", "written", "words"),
    [
        ("limits.session_memory", "1,5GB", "not a size"),
        ("limits.session_memory", "4G", "not a size"),
        ("limits.session_memory", "1.5", "not a size"),
        ("limits.session_memory", "0.5", "50%"),
        ("limits.session_memory", "150%", "at most 100%"),
        ("limits.source_size", "10%", "not a size"),
        ("limits.sessions", "0", "1 or more"),
        ("limits.sessions", "-1", "null for no limit"),
        ("limits.sessions", "2.5", "whole number"),
        ("limits.sessions", "true", "not a count"),
        ("limits.sessions", "[1]", "not a count"),
        ("timeouts.launch", "0", "above 0"),
        ("timeouts.launch", "1:30", "not a duration"),
        ("timeouts.launch", "5MiB", "not a duration"),
        ("timeouts.launch", "1e999", "not a duration"),
        ("timeouts.keepalive", "null", "cannot be empty or null"),
        ("listen", "7451", "HOST:PORT"),
        ("listen", "localhost:99999", "HOST:PORT"),
        ("listen", "", "cannot be empty or null"),
        ("backends", "[cpu, vulkan]", "'vulkan' is not a back end"),
        ("devices", "[]", "one or more"),
        ("guard", "on", "'auto' or 'off'"),
        ("log.level", "loud", "'debug', 'info'"),
        ("log.file", '""', "not a file's name"),
        ("tls.allow_plaintext", "perhaps", "boolean"),
        ("version", "2", "Upgrade arenad"),
    ],
)
def test_wrong_value_names_the_file_the_line_and_the_key(complaint, file, key, written, words):
    text = complaint(setting(key, written))
    assert text.startswith(f"{file}:2: {key}: ") and words in text and "\n" not in text


def test_every_wrong_value_is_reported_at_once(complaint):
    assert len(complaint("guard: 1\nlimits:\n  sessions: x\n  modules: y\n").splitlines()) == 3


def test_output_of_check_loads_again_to_the_same_in_any_locale(load, file):
    expected = load(SAMPLE)
    result = config("check", file, LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == load(result.stdout) == expected


@pytest.mark.parametrize("content", ["lisen: 1\n", None], ids=["wrong", "missing"])
def test_check_of_a_bad_file_exits_2_with_one_line(file, content):
    if content:
        file.write_text(content)
    result = config("check", file)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"arenad: {file}:") and result.stderr.count("\n") == 1


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(config("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_schema_accepts_what_users_write(validator, load):
    assert yaml.safe_load(SAMPLE)["guard"] is False
    for text in (EXAMPLE.read_text(), SAMPLE, "", "guard: 'off'", "backends: cpu", "devices: cpu:0", "limits:"):
        validator.validate(yaml.safe_load(text))
        validator.validate(load(text))


def test_schema_refuses_what_the_daemon_refuses(validator, complaint):
    wrong = {"lisen": 1, "limits.sesions": 1, "limits.sessions": 0, "limits.session_memory": "4G", "guard": "on"}
    wrong |= {"timeouts.idle": "soon", "backends": "[vulkan]", "devices": "[]", "version": 2}
    for key, value in wrong.items():
        assert complaint(setting(key, value))
        assert not validator.is_valid(yaml.safe_load(setting(key, value))), key
