"""Whatever a client sends ends at most its own session, with a message."""

import contextlib
import io
import socket
import struct
import tarfile
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import arenad.client
from arenad.server.frontends.tvm import wire
from fixtures.harness import MiB, wait_for
from fixtures.tvm_rpc import raw
from fixtures.tvm_rpc.raw import Raw, Refused, packet, values
from fixtures.tvm_rpc.stock import connect, error_of, module_file

pytestmark = pytest.mark.linux
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
WRONG_KEY = struct.pack("<i", raw.MAGIC + 2)


def archive(*members):
    """Each is a name and its content, or a TarInfo."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as packed:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                packed.addfile(member)
            else:
                member.size = len(content)
                packed.addfile(member, io.BytesIO(content))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("opening", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "tvm_greeting"),
        (struct.pack("<ii", raw.MAGIC, -1), "tvm_greeting"),
        (raw.greeting("client:other"), "tvm_key"),
        (raw.greeting("server:board"), "tvm_key"),
        (raw.greeting(""), "tvm_key"),
    ],
)
def test_wrong_greeting_is_refused_and_logged(start_tvm, opening, reason):
    daemon = start_tvm({"key": "board"})
    with Raw(daemon, key=None) as client:
        client.socket.sendall(opening)
        assert client.read() == WRONG_KEY
    assert daemon.events("call_refused")[0]["reason"] == reason
    assert "cannot find server that matches key=client:nope" in error_of(connect, daemon, "nope")
    assert not daemon.events("session_opened")
    assert connect(daemon, "board").cpu().exist


@pytest.mark.parametrize("timeout", ["soon", "-1", "nan"])
def test_wrong_session_timeout_is_explained(daemon, timeout):
    with pytest.raises(Refused, match=r"InvalidArgument: .*seconds"):
        Raw(daemon, f"client: -timeout={timeout}")


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (struct.pack("<Q", 1 << 62), "too large"),
        (struct.pack("<Qi", 100 * MiB, raw.CALL) + bytes(20 * MiB), "limits.binary_size"),
        (struct.pack("<Q", 2) + b"ab", "ends in the middle"),
        (packet(99), "no request"),
        (packet(raw.RETURN, values()), "no request"),
        (packet(raw.INIT, raw.blob(b"0.8.0") + values()), "one packet that starts it"),
        (packet(raw.FIND, values(raw.text("name"))[:-2]), "does not fit"),
        (packet(raw.FIND, struct.pack("<i", 2) + raw.NONE), "ends in the middle"),
        (packet(raw.FIND, struct.pack("<i", -1)), "-1 values"),
        (packet(raw.FIND, values(raw.NONE) + b"x"), "after its last value"),
        (packet(raw.FIND, values(struct.pack("<i", 11) + raw.blob(b"name"))), "older than TVM 0.21"),
        (packet(raw.ALLOCATE, values(raw.tensor(0, [1] * 65), raw.NONE)), "65 dimensions"),
        (packet(raw.ALLOCATE, values(raw.tensor(0, [-1, -1]), raw.NONE)), "negative extent"),
        (packet(raw.WRITE, raw.bare_tensor(1, [8]) + struct.pack("<Q", 8) + b"four"), "room for 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_packet_ends_its_session_with_a_message(daemon, sent, cause):
    with Raw(daemon) as bystander, Raw(daemon) as client:
        client.allocate(MiB)
        client.socket.sendall(sent)
        with pytest.raises(Refused, match=f"broke TVM's protocol: .*{cause}.*1 buffer \\(1.0 MiB\\)"):
            client.reply()
        assert bystander.allocate(1)


def test_connection_closes_after_the_last_word(daemon):
    with Raw(daemon, start=False) as client:
        with pytest.raises(Refused, match=r"version '0\.7\.0'"):
            client.ask(raw.INIT, raw.blob(b"0.7.0") + values())
        assert client.read() == b""


@pytest.mark.parametrize("cut", [3, 10, 30, 2 * MiB])
def test_client_that_goes_in_the_middle_of_a_packet_leaves_nothing(daemon, cut):
    with Raw(daemon) as client:
        whole = packet(raw.WRITE, raw.bare_tensor(client.allocate(4 * MiB), [4 * MiB]) + raw.blob(bytes(4 * MiB)))
        (session,) = daemon.client.status().sessions
        client.socket.sendall(whole[:cut])
    ending = daemon.ending_of(session.id)
    assert (ending["reason"], ending["reclaimed"]["buffer_bytes"]) == ("disconnect", 4 * MiB)


def test_client_that_stops_reading_blocks_nobody_and_still_times_out(daemon):
    with Raw(daemon, "client: -timeout=2") as client:
        size = 256 * MiB
        client.socket.sendall(
            packet(raw.READ, raw.bare_tensor(client.allocate(size), [size]) + struct.pack("<Q", size))
        )
        with Raw(daemon) as other:
            assert other.allocate(1)
        daemon.wait_until_empty()


def test_tensor_goes_up_and_down_in_one_packet(daemon):
    data = bytes(range(251)) * 20_000
    with Raw(daemon) as client:
        whole = raw.bare_tensor(client.allocate(len(data)), [len(data)])
        client.ask(raw.WRITE, whole + raw.blob(data))
        assert client.ask(raw.READ, whole + struct.pack("<Q", len(data))) == data


def test_handles_and_ranges_are_checked_and_the_session_goes_on(daemon):
    with Raw(daemon) as owner, Raw(daemon) as client:
        foreign = [owner.allocate(16) for _ in range(20)][-1]
        live, freed = client.allocate(16), client.allocate(16)
        client.ask(raw.FREE, values(raw.CPU, raw.pointer(freed)))
        module = client.load("a.so", module_file("by_hand.so").read_bytes())
        touch, dropped = client.function(module, "touch"), client.function(module, "echo")
        client.ask(raw.DROP, values(raw.pointer(dropped)))
        eight = struct.pack("<Q", 8)

        def call(function, *arguments):
            return raw.CALL, struct.pack("<Q", function) + values(*arguments)

        for cause, code, body in [
            ("no tensor", raw.READ, raw.bare_tensor(freed, [16]) + eight),
            ("no tensor", raw.READ, raw.bare_tensor(foreign, [16]) + eight),
            ("no tensor", raw.READ, raw.bare_tensor(module, [16]) + eight),
            ("no tensor", raw.WRITE, raw.bare_tensor(0x7FFF_0000_0000, [16]) + raw.blob(bytes(MiB))),
            ("no tensor", raw.FREE, values(raw.CPU, raw.pointer(freed))),
            ("no tensor", *call(touch, raw.tensor(freed, [16]))),
            ("past the end", raw.READ, raw.bare_tensor(live, [16], offset=9) + eight),
            ("past the end", raw.READ, raw.bare_tensor(live, [16], offset=(1 << 64) - 4) + eight),
            ("past the end", raw.WRITE, raw.bare_tensor(live, [99]) + raw.blob(bytes(17))),
            ("past the end", raw.COPY, values(raw.tensor(live, [17]), raw.tensor(live, [17]), raw.NONE)),
            ("past the end", *call(touch, raw.tensor(live, [1 << 62] * 64))),
            ("cannot be copied", raw.COPY, values(raw.tensor(live, [8]), raw.tensor(live, [16]), raw.NONE)),
            ("no cuda", raw.READ, raw.bare_tensor(live, [16], device=(2, 0)) + eight),
            ("larger than any", raw.ALLOCATE, values(raw.tensor(0, [1 << 62] * 64), raw.NONE)),
            ("no module or function", *call(dropped)),
            ("no module or function", *call(live)),
            ("no module or function", raw.DROP, values(raw.pointer(dropped))),
            ("is a module", *call(module)),
            ("does not take", raw.FIND, values(raw.integer(1))),
        ]:
            with pytest.raises(Refused, match=cause):
                client.ask(code, body)
        assert client.ask(raw.READ, raw.bare_tensor(live, [16]) + struct.pack("<Q", 16)) == bytes(16)


def test_names_and_members_outside_the_folder_are_refused(daemon, tmp_path):
    outside, code = tmp_path / "outside.o", module_file("reverse.o").read_bytes()
    outside.write_bytes(b"untouched")
    climbing = "../" * 20 + str(outside)
    with Raw(daemon) as client:
        for name in (str(outside), climbing, "..\\x.so", "C:x.so", "a\0b", ".", "x" * 2000):
            for function, more in (
                ("upload", [raw.binary(b"x")]),
                ("download", []),
                ("remove", []),
                ("load_module", []),
            ):
                with pytest.raises(Refused, match="not a path inside the session's folder"):
                    client.call(f"tvm.rpc.server.{function}", raw.text(name), *more)
        for cause, data in [
            ("outside the session's folder", archive((climbing, code))),
            ("outside the session's folder", archive((str(outside), code))),
            ("is a link", archive(("lib0.o", str(outside)))),
            ("limits.binary_size", archive(("lib0.o", bytes(9 * MiB)))),
            ("holds no object file", archive(("notes.txt", b"x"))),
            ("cut short", archive(("lib0.o", code))[:-400]),
        ]:
            with pytest.raises(Refused, match=cause):
                client.load("a.tar", data)
        assert client.load("a.tar", archive(("deep/-o.o", code)))
    assert outside.read_bytes() == b"untouched"


def test_silent_connections_block_nobody_even_at_the_limit(start_tvm):
    daemon = start_tvm(limits={"connections": 4})
    with contextlib.ExitStack() as stack:
        working = stack.enter_context(Raw(daemon))
        silent = [stack.enter_context(Raw(daemon, key=None)) for _ in range(10)]
        assert stack.enter_context(Raw(daemon)).allocate(1) and working.allocate(1)
        assert silent[0].read() == b""


def test_log_takes_one_refusal_a_second_from_both_protocols_together(start_tvm):
    daemon = start_tvm({"key": "board"})
    began = time.monotonic()
    while len(daemon.events("call_refused")) < 3:
        with Raw(daemon, key=None) as client:
            client.socket.sendall(raw.greeting("client:other"))
            assert client.read() == WRONG_KEY
        with pytest.raises(arenad.client.AuthError):
            arenad.client.connect(daemon.address, token="wrong", timeout=30)
        assert time.monotonic() - began < 60
    assert time.monotonic() - began >= 2


def test_only_listed_networks_may_connect(start_tvm):
    daemon = start_tvm({"allow": ["127.0.0.2", "10.0.0.0/8"]})
    with Raw(daemon, key=None) as client:
        assert client.read() == b""
        port = client.socket.getpeername()[1]
    assert wait_for(lambda: daemon.events("call_refused"), "the log")[0]["reason"] == "tvm_network"
    with socket.create_connection(("127.0.0.1", port), 30, ("127.0.0.2", 0)) as listed:
        listed.sendall(raw.greeting())
        assert listed.recv(4) == struct.pack("<i", raw.MAGIC)


NUMBERS = st.one_of(st.integers(-2, 9), st.sampled_from([1 << 20, 1 << 31, (1 << 63) - 1, -(1 << 63)]))
HANDLES = st.one_of(st.integers(0, 6), st.integers(1 << 48, (1 << 48) + 12))
DEVICES = st.sampled_from([(1, 0), (1, 0), (1, -1), (2, 0), (99, 0)])
BARE_TENSORS = st.builds(raw.bare_tensor, HANDLES, st.lists(NUMBERS, max_size=3), st.integers(0, 20), DEVICES)
VALUES = st.one_of(
    st.just(raw.NONE),
    NUMBERS.map(raw.integer),
    st.builds(raw.pointer, HANDLES, st.sampled_from([4, 68, 73])),
    BARE_TENSORS.map(lambda described: struct.pack("<i", 7) + described),
    DEVICES.map(lambda device: struct.pack("<iii", 6, *device)),
    st.builds(
        lambda tag, data: struct.pack("<i", tag) + data, st.sampled_from([2, 3, 5]), st.binary(min_size=8, max_size=8)
    ),
    st.one_of(st.sampled_from(["a.so", "echo", ""]), st.text(max_size=8)).map(raw.text),
    st.binary(max_size=16).map(raw.binary),
)
LISTS = st.lists(VALUES, max_size=4).map(lambda items: values(*items))
PACKETS = st.one_of(
    st.builds(packet, st.integers(9, 21), LISTS),
    st.builds(lambda handle, rest: packet(raw.CALL, struct.pack("<Q", handle) + rest), HANDLES, LISTS),
    st.builds(lambda at, size: packet(raw.READ, at + struct.pack("<Q", size)), BARE_TENSORS, st.integers(0, 40)),
    st.builds(lambda at, data: packet(raw.WRITE, at + raw.blob(data)), BARE_TENSORS, st.binary(max_size=40)),
)


@st.composite
def damaged(draw, whole):
    data = bytearray(draw(whole))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


@settings(SEEDED, max_examples=600)
@given(st.one_of(damaged(LISTS), st.binary(max_size=64)))
def test_parser_gives_values_or_says_malformed(body):
    with contextlib.suppress(wire.Malformed):
        assert len(wire.Reader(body).values()) == struct.unpack_from("<i", body)[0]


@settings(SEEDED, max_examples=120)
@given(st.lists(PACKETS, max_size=12), damaged(PACKETS))
def test_daemon_answers_any_packets_and_keeps_nothing(daemon, packets, last):
    with Raw(daemon) as client:
        client.allocate(16), client.allocate(32)
        module = client.load("a.so", module_file("by_hand.so").read_bytes())
        client.function(module, "fail"), client.function(module, "long_text")
        try:
            for sent in packets:
                client.socket.sendall(sent)
                try:
                    client.reply()
                except Refused as error:
                    if not str(error).startswith(("InvalidArgument", "QuotaExceeded", "ValueError: as asked")):
                        raise
        except Refused as error:
            assert "broke TVM's protocol" in str(error)
        client.socket.sendall(last)
        client.socket.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionResetError):
            assert b"InternalError" not in client.read()
