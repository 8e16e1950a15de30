"""A daemon on the stand-in driver or, under `make test-gpu`, on the machine's first GPU."""

import os
import sys
from dataclasses import asdict
from importlib.metadata import version

from arenad.server.backends.cuda.presence import extra_for_driver
from harness import ROOT, Daemon
from standin import StandIn

REAL = bool(os.environ.get("TEST_GPU"))
DESTRUCTIVE = os.environ.get("TEST_DESTRUCTIVE", "") not in ("", "0")
# The packages in .venv are for CUDA 13, which an older driver cannot run.
_TOO_NEW = REAL and extra_for_driver() == "cuda12" and not version("cuda-bindings").startswith("12.")
PYTHON = ROOT / "build/cuda12/bin/python" if _TOO_NEW else sys.executable
# Read before the tests hide every GPU.
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
_HELD = ("allocations", "bytes", "pinned_buffers", "modules", "streams", "events", "running_kernels")


class GpuDaemon(Daemon):
    driver = None  # the stand-in, unless the GPU is real

    def ledger(self):
        return self.driver.ledger(self.process.pid)

    def assert_holds_nothing(self):
        self.wait_until_empty()
        assert self.client.status().failed_releases == 0
        assert not self.events("command_failed") and not self.events("thread_failed")
        if self.driver:
            wrong = {name: count for name, count in asdict(self.ledger()).items() if count}
            assert not wrong.keys() & {*_HELD, "misuses", "unsupported"}, wrong
            assert wrong["contexts"] == len(self.client.devices())


def environment(driver):
    return driver.env | {"CUDA_VISIBLE_DEVICES": None} if driver else {"CUDA_VISIBLE_DEVICES": _VISIBLE}


def serve(state, folder, config=None, *, real=REAL, python=PYTHON, **settings):
    driver = None if real else StandIn(folder, **settings)
    config = {"backends": ["cuda"], "devices": ["cuda:0"] if real else "all", **(config or {})}
    daemon = GpuDaemon(state, config, environment(driver), command=(python, "-m", "arenad.cli", "serve"))
    daemon.driver = driver
    return daemon
