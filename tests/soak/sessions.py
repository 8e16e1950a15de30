"""What each kind of session in the soak does, and what must come of it."""

import contextlib
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import psutil

from arenad.client import CompileError, InvalidArgument, KernelFault, QuotaExceeded, SessionLost, SessionTimeout
from fixtures.harness import MiB, wait_for
from fixtures.kernels import assert_session_works, backend, compile_common, geometry, launch, source_for

# Long enough that no wait for a core, or for fifteen other clients, can pass for a hang.
PATIENCE = 120

_CPU_ONLY = """
#undef NDEBUG
#include <assert.h>
#include <stdlib.h>
#include <string.h>
void aborts(int *out) { abort(); }
void exits(int *out) { exit(3); }
void asserts(int *out) { assert(*out == 1); }
void traps(int *out) { __builtin_trap(); }
int recurses(volatile int *out) {
    volatile char frame[1 << 16];
    frame[*out] = 1;
    return *out ? 0 : recurses(out) + frame[*out];
}
void *volatile kept;
void leaks(long size, int count) { while (count--) kept = memset(malloc(size), 1, size); }
void prints(int number) { printf("number %d\\n", number); }
"""


@contextlib.contextmanager
def _raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), f"the {kind.__name__} does not say {words!r}: {error}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def _fill_arena(session):
    """Returns a module and a buffer of 1000 ints, after a check that no earlier session shows through it."""
    module, out = compile_common(session), session.alloc(1000, np.int32)
    assert not out.download().any(), "a new buffer is not all zeros"
    out.fill(5)
    return module, out


def status_of(client, session_id):
    return next((status for status in client.status().sessions if status.id == session_id), None)


def wait_until_running(client, session_id):
    def running():
        status = status_of(client, session_id)
        assert status, f"session {session_id} ended before its kernel ran"
        return status.state == "running" and status

    return wait_for(running, f"the kernel of session {session_id} to run", PATIENCE)


def run_for_ever(session, module, out):
    launch(session, module, "endless", out, timeout=PATIENCE)


# ---- Sessions that end by closing ----


def tidy(client, device, seed):
    with client.session(device) as session:
        assert_session_works(session, seed)


def untidy(client, device, seed):
    """Frees nothing."""
    a, b = np.random.default_rng(seed).random((2, 1 + seed % 4096), np.float32)
    with client.session(device) as session:
        with session.batch():
            out = session.alloc(a.size, np.float32)
            launch(session, compile_common(session), "add", out, *map(session.upload, (a, b)), np.int32(a.size))
        assert np.array_equal(out.download(), a + b), "wrong answer"


def timed(client, device, seed):
    with client.session(device) as session:
        module, out = compile_common(session), session.alloc(1, np.uint32)
        timing = module.kernel("slow").benchmark([out, np.int64(100)], max_samples=5, **geometry(device))
        assert len(timing.samples_ms) == 5


def new_source(client, device, seed):
    with client.session(device) as session:
        module = session.compile(f"long answer(void) {{ return {seed}; }}")
        assert launch(session, module, "answer", returns=np.int64) == seed, "wrong answer"


def leaks(client, device, seed):
    with client.session(device) as session:
        module = session.compile(source_for(device, _CPU_ONLY))
        launch(session, module, "leaks", np.int64(100), np.int32(1000))
        launch(session, module, "leaks", np.int64(MiB), np.int32(2))


def prints(client, device, seed):
    with client.session(device) as session:
        launch(session, session.compile(source_for(device, _CPU_ONLY)), "prints", np.int32(seed))
    assert session.output == f"number {seed}\n", f"wrong output: {session.output!r}"


def compile_error(client, device, seed):
    with client.session(device) as session:
        with _raises(CompileError, ""):
            session.compile(f"broken {seed}")
        assert_session_works(session, seed)


def over_quota(client, device, seed):
    with client.session(device) as session:
        with _raises(QuotaExceeded, "limit"):
            session.alloc(1 << 50, np.uint8)
        assert_session_works(session, seed)


def freed_handle(client, device, seed):
    with client.session(device) as session:
        module, out = _fill_arena(session)
        out.free()
        with _raises(InvalidArgument, "freed"):
            launch(session, module, "poke", out, np.int64(0))
        assert_session_works(session, seed)


# ---- Sessions that the daemon ends ----


def hang(client, device, seed):
    with client.session(device) as session:
        module, out = _fill_arena(session)
        with _raises(SessionTimeout, "'endless' ran past its launch timeout"):
            launch(session, module, "endless", out, timeout=(1 + seed % 15) / 1000)


def wild_pointer(address, words, client, device, seed):
    with client.session(device) as session:
        module, _ = _fill_arena(session)
        with _raises(KernelFault, words):
            launch(session, module, "wild", np.int64(address))


def overrun(index, words, client, device, seed):
    with client.session(device) as session:
        module, out = _fill_arena(session)
        with _raises(KernelFault, f"{words} of argument 0: at byte offset {4 * index} "):
            launch(session, module, "poke", out, np.int64(index))


def misbehave(kernel, words, client, device, seed):
    with client.session(device) as session:
        module = session.compile(source_for(device, _CPU_ONLY))
        launch(session, module, "leaks", np.int64(1000), np.int32(100))
        with _raises(KernelFault, words):
            launch(session, module, kernel, session.alloc(1, np.int32))


def idle(client, device, seed):
    with _raises(SessionTimeout, "idle timeout"), client.session(device, idle=0.05) as session:
        _, out = _fill_arena(session)
        wait_for(lambda: not status_of(client, session.id), "the idle timeout", PATIENCE)
        out.download()


def lifetime(client, device, seed):
    """Its deadline falls in any command, or between two."""
    with _raises(SessionTimeout, "lifetime"), client.session(device, lifetime=(1 + seed % 300) / 1000) as session:
        wait_for(lambda: assert_session_works(session, seed), "the end of the lifetime", PATIENCE)


def dropped(client, device, seed):
    """The client's TCP connection breaks under it, so its next session also has to reconnect."""

    def cut(session_id):
        port = int(wait_until_running(client, session_id).peer.rpartition(":")[2])
        daemon_port = int(client.address.rpartition(":")[2])
        for held in psutil.Process().net_connections("tcp"):
            if held.raddr and (held.laddr.port, held.raddr.port) == (port, daemon_port):
                with socket.socket(fileno=os.dup(held.fd)) as connection:
                    connection.shutdown(socket.SHUT_RDWR)
                return True
        return False  # The OS's list can skip a connection while others come and go.

    with client.session(device) as session, ThreadPoolExecutor(1) as pool:
        module, out = _fill_arena(session)
        cutting = pool.submit(wait_for, partial(cut, session.id), "the connection to be cut", PATIENCE)
        with _raises(SessionLost, "connection"):
            run_for_ever(session, module, out)
        cutting.result()


def be_killed(client, device):
    """In a process of its own. Prints its session's ID."""
    with client.session(device) as session:
        module, out = _fill_arena(session)
        session.alloc(4 * MiB, np.uint8).fill(1)
        print(session.id, flush=True)
        run_for_ever(session, module, out)


@dataclass(frozen=True)
class Kind:
    run: Callable
    ending: str  # the reason that the daemon must record
    on_cpu: int  # of each 100 sessions on that back end
    on_opencl: int

    def share(self, device):
        return self.on_cpu if backend(device) == "cpu" else self.on_opencl


KINDS = {
    "tidy": Kind(tidy, "close", 18, 23),
    "untidy": Kind(untidy, "close", 27, 40),
    "timed": Kind(timed, "close", 2, 2),
    # PoCL 3.1 never unloads a kernel, so there new sources are a matter for the audit and its planned restart.
    "new source": Kind(new_source, "close", 2, 0),
    "leaks": Kind(leaks, "close", 8, 0),
    "prints": Kind(prints, "close", 2, 0),
    "compile error": Kind(compile_error, "close", 1, 1),
    "over quota": Kind(over_quota, "close", 2, 2),
    "freed handle": Kind(freed_handle, "close", 2, 2),
    "hang": Kind(hang, "launch_timeout", 12, 12),
    "null pointer": Kind(partial(wild_pointer, 0, "null pointer"), "fault", 2, 2),
    # Above every address that a process can have, so it cannot land in something that is mapped.
    "wild pointer": Kind(partial(wild_pointer, -4096, "wild"), "fault", 2, 2),
    "overrun by one": Kind(partial(overrun, 1000, "past the end"), "fault", 3, 3),
    "underrun by one": Kind(partial(overrun, -1, "before the start"), "fault", 2, 2),
    "far overrun": Kind(partial(overrun, 1 << 28, "past the end"), "fault", 2, 2),
    "abort": Kind(partial(misbehave, "aborts", "abort()"), "fault", 2, 0),
    "exit": Kind(partial(misbehave, "exits", "exit(3)"), "fault", 1, 0),
    "assert": Kind(partial(misbehave, "asserts", "assertion"), "fault", 1, 0),
    "trap": Kind(partial(misbehave, "traps", "trap"), "fault", 1, 0),
    "stack overflow": Kind(partial(misbehave, "recurses", "overflowed its stack"), "fault", 1, 0),
    "idle": Kind(idle, "idle_timeout", 2, 3),
    "lifetime": Kind(lifetime, "session_timeout", 3, 2),
    "dropped": Kind(dropped, "disconnect", 2, 2),
}
