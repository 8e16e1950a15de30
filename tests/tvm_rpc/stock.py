"""TVM's own client and tracker."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from arenad.shared.address import Address
from harness import clean_environment, is_gone, wait_for

THREADS = 4
ENVIRONMENT = {"TVM_NUM_THREADS": THREADS}


@functools.cache
def load_tvm():
    """Without its compiler, whose LLVM would meet PoCL's in this process."""
    with mock.patch.dict(os.environ, TVM_USE_RUNTIME_LIB="1"):
        import tvm
        import tvm.rpc
    return tvm


@functools.cache
def _modules():
    folder = tempfile.TemporaryDirectory(prefix="arenad-tvm-")
    subprocess.run([sys.executable, Path(__file__).with_name("compile_modules.py"), folder.name], check=True)
    return folder


def module_file(name):
    return Path(_modules().name, name)


def address_of(daemon):
    return Address.parse(daemon.events("serving")[-1]["tvm"])


def connect(daemon, key="", timeout=0):
    """The session closes when the last reference to it, or to anything of it, goes."""
    address = address_of(daemon)
    return load_tvm().rpc.connect(address.host, address.port, key, timeout)


def load(remote, name):
    remote.upload(str(module_file(name)))
    return remote.load_module(name)


def tensor(array, device):
    return load_tvm().runtime.tensor(array, device)


def empty(shape, device, dtype="float32"):
    return load_tvm().runtime.empty(shape, dtype, device)


def error_of(call, *arguments):
    """As its class's name and its text. The exception itself would keep its frames' session open."""
    try:
        call(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it did not fail")


class Tracker:
    """`python -m tvm.exec.rpc_tracker`, on loopback."""

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def start(self):
        self._process = psutil.Popen(
            [
                *(sys.executable, "-m", "tvm.exec.rpc_tracker", "--silent", "--host", "127.0.0.1"),
                *("--port", str(self.port), "--port-end", str(self.port + 1)),
            ],
            env=clean_environment(TVM_USE_RUNTIME_LIB=1),
        )
        wait_for(self._answers, "the tracker", 120)

    def stop(self):
        family = [*self._process.children(recursive=True), self._process]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: all(map(is_gone, family)), "the tracker to end")
        self._process.wait()

    def session(self):
        return load_tvm().rpc.connect_tracker("127.0.0.1", self.port)

    def free(self, key):
        return self.session().summary()["queue_info"].get(key, {"free": 0})["free"]

    def wait_for_free(self, key, count):
        wait_for(lambda: self.free(key) == count, f"{count} slots on offer")

    def _answers(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()


def free_port():
    """Below the range that the OS hands out, so that no other test's connection takes it meanwhile."""
    for port in range(20_000 + os.getpid() % 1000 * 10, 32_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
