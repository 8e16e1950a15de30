"""A stream that outlives its session, to serve the next: every promise holds on it, and it holds nothing up."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from arenad.client import SessionClosed, SessionTimeout, connect
from arenad.server.frontends.grpc.kept_streams import MOST_KEPT, KeptStreams
from arenad.v1 import arenad_pb2 as pb
from fixtures.harness import TOKEN, clean_environment, wait_for, wait_until_quiet
from fixtures.kernels import assert_device_works, assert_session_works, compile_common, launch
from fixtures.wire import AUTH, INVALID, Wire, allocate, compile_, read, refusal, write
from fixtures.wire import launch as wire_launch


@pytest.fixture
def wire(daemon):
    with contextlib.closing(Wire(daemon.address)) as wire:
        yield wire


def keep(stream):
    stream.send(close=True, keep_stream=True)
    reply = stream.answer()
    assert reply.stream_kept and reply.ended.released and reply.ended.reason == "close"
    return reply


def second_session(wire):
    """On a stream that has had one. The daemon may end a kept stream, and on a slow machine it will."""

    def attempt():
        stream = wire.session()
        stream.do(allocate(1, 4), write(1, b"used"))
        assert keep(stream).ended.held.buffers == 1
        stream.send(open=pb.Open(device="cpu:0"))
        if reply := next(stream.call, None):
            assert reply.opened.id.number > stream.opened.id.number
            stream.opened = reply.opened
            return stream
        return None

    return wait_for(attempt, "a session on a kept stream")


# ---- On the wire ----


def test_next_session_has_nothing_of_the_last(wire):
    stream = second_session(wire)
    assert wire.status().held.buffers == 0
    assert refusal(stream.ask(read(1, 4, id=5))) == (INVALID, 5)
    assert stream.do(allocate(1, 4), read(1, 4))[0].data == bytes(4)


def test_client_that_does_not_ask_has_its_stream_ended(wire):
    stream = wire.session()
    stream.send(close=True)
    reply = stream.last_reply()
    assert reply.ended.released and not reply.stream_kept


@pytest.mark.parametrize(("kernel", "timeout", "reason"), [("endless", 0.02, "timeout"), ("crash", 10, "fault")])
def test_any_ending_but_a_close_is_told_and_ends_the_stream(daemon, wire, kernel, timeout, reason):
    stream = second_session(wire)
    stream.do(allocate(1, 4), compile_(2))
    stream.send(wire_launch(2, kernel, timeout=timeout), close=True, keep_stream=True)
    reply = stream.last_reply()
    assert reason in reply.ended.reason and not reply.stream_kept
    reclaimed = daemon.ending_of(stream.opened.id.number)["reclaimed"]
    assert (reclaimed["buffers"], reclaimed["modules"]) == (1, 1)


def test_dropping_the_stream_stops_the_kernel_of_a_later_session(daemon, wire):
    stream = second_session(wire)
    stream.do(compile_(1))
    stream.send(wire_launch(1, "endless", timeout=100))
    daemon.wait_until_running()
    stream.call.cancel()
    assert daemon.ending_of(stream.opened.id.number)["reason"] == "disconnect"
    wait_until_quiet(daemon.process)


def test_session_in_use_outlives_the_time_for_which_streams_are_kept(wire):
    stream, unused = second_session(wire), wire.session()
    keep(unused)
    assert list(unused.call) == []
    stream.do(allocate(1, 4))


def test_commands_on_a_kept_stream_run_nowhere(wire):
    stream = wire.session()
    keep(stream)
    stream.send(allocate(1, 4))
    assert all(refusal(reply) == (INVALID, 0) for reply in stream.call)
    assert not wire.status().sessions


def test_kept_streams_take_no_session_and_give_their_threads_back(start_daemon):
    daemon = start_daemon({"limits": {"sessions": 1}})
    process = daemon.process
    with contextlib.closing(Wire(daemon.address)) as wire:
        before, streams = process.num_threads(), []
        for _ in range(MOST_KEPT + 8):
            streams.append(stream := wire.session())
            keep(stream)
        for stream in streams:
            assert (list(stream.call), stream.call.code()) == ([], grpc.StatusCode.OK)
        wait_for(lambda: process.num_threads() < before + 8, "their threads to end")


def test_parking_is_bounded_and_each_stream_has_one_fate():
    parking, ended = KeptStreams(), []
    streams = [lambda number=number: ended.append(number) for number in range(MOST_KEPT + 1)]
    assert list(map(parking.enter, streams)) == [True] * MOST_KEPT + [False]
    assert parking.leave(streams[0]) and not parking.leave(streams[0])
    parking.close()
    assert sorted(ended) == list(range(1, MOST_KEPT))
    assert not parking.leave(streams[1]) and not parking.enter(streams[0])


@pytest.mark.linux
def test_shutdown_ends_a_kept_stream_in_good_order(start_daemon):
    daemon = start_daemon()
    with contextlib.closing(Wire(daemon.address)) as wire:
        keep(stream := wire.session())
        daemon.process.send_signal(signal.SIGTERM)
        assert (list(stream.call), stream.call.code()) == ([], grpc.StatusCode.OK)
        assert daemon.stop() == 0


# ---- Through the client ----


def test_closed_session_cannot_touch_the_next_on_its_stream(daemon):
    with daemon.client.session("cpu:0") as old:
        stale = old.alloc(4, np.int32)
    with daemon.client.session("cpu:0") as new:
        fresh = new.upload(np.arange(4, dtype=np.int32))
        with pytest.raises(SessionClosed):
            stale.fill(7)
        old.close()
        del old, stale
        assert fresh.download().tolist() == [0, 1, 2, 3]


def test_threads_that_share_streams_each_get_their_own_answers(daemon):
    def work(seed):
        for turn in range(10):
            with daemon.client.session("cpu:0") as session:
                assert session.upload(np.int32([seed, turn])).download().tolist() == [seed, turn]
                if turn == seed:
                    with pytest.raises(SessionTimeout):
                        launch(session, compile_common(session), "endless", session.alloc(1, np.int32), timeout=0.01)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_client_lets_go_of_a_kept_stream_by_itself_and_opens_another(daemon):
    with daemon.connect() as client:
        before = set(threading.enumerate())
        assert_device_works(client, "cpu:0")
        wait_for(lambda: set(threading.enumerate()) <= before, "the stream's threads to end")
        assert_device_works(client, "cpu:0")


def test_kept_stream_of_a_dead_daemon_costs_no_error(start_daemon):
    daemon = start_daemon()
    process = daemon.process
    daemon.client.session("cpu:0").close()
    process.kill()
    with daemon.client.session("cpu:0") as session:
        assert_session_works(session)


FORKS = """
import os, sys, numpy as np, arenad.client as arenad

def work(client):
    with client.session("cpu:0") as session:
        assert session.upload(np.int32([os.getpid()])).download()[0] == os.getpid()

client = arenad.connect(sys.argv[1])
work(client)
if not (child := os.fork()):
    os._exit(0)
assert client._connection.parked.take() is None
work(client)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.linux
def test_fork_finds_no_kept_stream_and_the_parent_goes_on(daemon):
    command = [sys.executable, "-c", FORKS, daemon.address]
    done = subprocess.run(command, env=clean_environment(ARENAD_TOKEN=TOKEN), capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_client_works_with_a_daemon_that_keeps_no_stream(daemon, wire):
    """Such as an earlier release, which passes over the field that asks for it."""

    def forward(requests, context):
        def unaware():
            with contextlib.suppress(grpc.RpcError):
                for request in requests:
                    request.ClearField("keep_stream")
                    yield request

        streams.append(context)
        yield from wire.stub.RunSession(unaware(), metadata=AUTH)

    streams = []
    encode = {"response_serializer": lambda reply: reply.SerializeToString()}
    methods = {
        "RunSession": grpc.stream_stream_rpc_method_handler(forward, pb.Request.FromString, **encode),
        "ListDevices": grpc.unary_unary_rpc_method_handler(lambda request, context: pb.DeviceList(), **encode),
    }
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("arenad.v1.Arenad", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with connect(f"127.0.0.1:{port}", token=TOKEN) as client:
                for _ in range(2):
                    with client.session("cpu:0") as session:
                        data = np.frombuffer(os.urandom(3 << 20), np.uint8)
                        assert np.array_equal(session.upload(data).download(), data)
                    assert not wire.status().sessions
        finally:
            server.stop(None).wait()
    assert len(streams) == 2
