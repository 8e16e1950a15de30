"""TVM's client on Linux, and a daemon on Windows."""

import json
import tarfile
import threading

import numpy as np
import pytest

from arenad.client import connect as connect_arenad
from arenad.shared.address import Address
from fixtures.harness import TESTS, TOKEN, wait_for
from fixtures.tvm_rpc.stock import ENVIRONMENT, empty, error_of, load, load_tvm, tensor
from fixtures.windows.wine import PYTHON

pytestmark = pytest.mark.wine


def test_trial_hangs_and_crashes_cost_no_restart_and_leave_no_dll(wine, tmp_path):
    with tarfile.open(by_hand := tmp_path / "by_hand.tar", "w") as archive:
        archive.add(TESTS / "fixtures/tvm_rpc/by_hand.c", "by_hand.c")
    (config := tmp_path / "config.yaml").write_text("{backends: [cpu], timeouts: {launch: 2s}}")
    settings = ENVIRONMENT | {"ARENAD_STATE_DIR": wine.path(tmp_path / "state"), "ARENAD_TOKEN": TOKEN}
    command = PYTHON, "-m", "arenad.cli", "tvm-server", "--port", "0", "--config", wine.path(config)
    with wine.start(*command, env=settings) as supervisor:
        try:
            serving = next(json.loads(line) for line in supervisor.stdout if '"event": "serving"' in line)
            threading.Thread(target=supervisor.stdout.read, daemon=True).start()
            address = Address.parse(serving["tvm"])

            def trial():
                remote, data = load_tvm().rpc.connect(address.host, address.port), np.arange(1024, dtype=np.float32)
                a, c = tensor(data, remote.cpu()), empty(data.shape, remote.cpu())
                timing = load(remote, "reverse_windows.tar").time_evaluator("main", remote.cpu(), repeat=2)(a, c)
                assert np.array_equal(c.numpy(), (data + 1)[::-1] * 2) and min(timing.results) > 0

            def failure_of(function):
                remote = load_tvm().rpc.connect(address.host, address.port)
                remote.upload(str(by_hand))
                return error_of(remote.load_module(by_hand.name)[function])

            trial()
            assert "ValueError: as asked" in failure_of("fail")
            assert failure_of("all_hang").startswith("RPCSessionTimeoutError")
            assert "KernelFault" in failure_of("last_crashes")
            trial()
            with connect_arenad(serving["address"], token=TOKEN) as client:
                wait_for(lambda: not client.status().sessions, "every session to be released")
                assert (client.status().boot_id, client.status().failed_releases) == (serving["boot_id"], 0)
            assert not list((tmp_path / "state/run").rglob("module-*"))
        finally:
            supervisor.kill()
