"""32 clients at once beside one alone, each a process with a connection of its own, on `cpu`."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import libraries
from arenad.client import Client, connect
from bench import Bench, Result, interleave
from fixtures.harness import TOKEN
from libraries import ELEMENTS

_CLIENTS = 32
_SECONDS = 1.0
# A client is starved if it gets less than this of an equal share.
_LEAST_SHARE = 0.5


def run(bench: Bench) -> Iterator[Result]:
    library, spawn = libraries.build(bench.folder), multiprocessing.get_context("spawn")
    with bench.daemon({"backends": ["cpu"]}) as daemon, contextlib.ExitStack() as stack:
        clients = []
        for _ in range(_CLIENTS):
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_obey, args=(theirs, daemon.address, library))
            process.start()
            theirs.close()
            stack.callback(process.join)
            clients.append(stack.enter_context(ours))
        for client in clients:
            client.recv()
        daemon.wait_for_standby()
        shares: list[float] = []
        timers = {"crowd": partial(_round, clients, shares), "alone": partial(_round, clients[:1], [])}
        costs = interleave(timers, max(1, bench.repeats // 4))
    yield Result.speed(f"{_CLIENTS} clients at once, for each job", "one client", costs["crowd"], costs["alone"], 1)
    yield Result("the slowest client's jobs, over the mean", shares[1:], "x", floor=_LEAST_SHARE)


def _round(clients: Sequence[Connection], shares: list[float]) -> float:
    """The seconds for each job, of all clients together. Adds the slowest one's share to `shares`."""
    began = time.monotonic()
    for client in clients:
        client.send(began + _SECONDS)
    done = [client.recv() for client in clients]
    shares.append(min(done) / statistics.mean(done))
    return (time.monotonic() - began) / sum(done)


def _obey(orders: Connection, address: str, library: Path) -> None:
    with connect(address, token=TOKEN, timeout=60) as client, contextlib.suppress(EOFError):
        orders.send(_job(client, library))
        while until := orders.recv():
            done = 0
            while time.monotonic() < until:
                _job(client, library)
                done += 1
            orders.send(done)


def _job(client: Client, library: Path) -> None:
    data = np.arange(ELEMENTS, dtype=np.float32)
    with client.session("cpu:0") as session, session.batch():
        out = session.alloc(ELEMENTS, np.float32)
        session.load(library).kernel("add_one").launch([session.upload(data), out])
        assert np.array_equal(out.download(), data + 1)
