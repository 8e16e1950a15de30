"""TVM's own client, on arenad and on TVM's fork server."""

import io
import tarfile
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tvm

import tvm_peer
from arenad.shared.address import Address
from bench import Bench, Result, Timer, interleave, timed
from libraries import ELEMENTS

_FORK = "TVM's fork server"
_TRANSFER_BYTES = 64 << 20


def run(bench: Bench) -> Iterator[Result]:
    library, archive = (tvm_peer.build_library(bench.folder, suffix) for suffix in (".so", ".tar"))
    with bench.daemon({"backends": ["cpu"], "tvm": {"listen": "127.0.0.1:0"}}) as daemon, tvm_peer.server() as theirs:
        daemon.wait_for_standby()
        ours = Address.parse(daemon.events("serving")[0]["tvm"]).port

        def compare(case: str, timer: Callable[[int], Timer], at_least: float | None, rounds: int) -> Result:
            costs = interleave({"ours": timer(ours), "theirs": timer(theirs)}, max(1, rounds))
            return Result.speed(f"TVM's client: {case}", _FORK, costs["ours"], costs["theirs"], at_least)

        yield compare("open a session, allocate, close", _sessions, 8, bench.repeats)
        yield compare("one trial", partial(_trials, library, lambda _: None), 2.5, bench.repeats)
        yield compare("one trial of a new .so", partial(_trials, library, _renew_library), 2.5, bench.repeats)
        yield compare("one trial of a new .tar", partial(_trials, archive, _renew_archive), None, bench.repeats // 3)
        yield compare("upload 64 MiB", partial(_transfer, True), 1.5, bench.repeats // 4)
        yield compare("download 64 MiB", partial(_transfer, False), 1.5, bench.repeats // 4)


def _sessions(port: int) -> Timer:
    return timed(partial(tvm_peer.open_allocate_close, port), 20)


def _trials(module: Path, renew: Callable[[Path], None], port: int) -> Timer:
    data = np.arange(ELEMENTS, dtype=np.float32)

    def timer() -> float:
        seconds = []
        for _ in range(4):
            renew(module)
            began = time.perf_counter()
            answer = tvm_peer.trial(port, module, data)
            seconds.append(time.perf_counter() - began)
            assert np.array_equal(answer, data + 1)
        return sum(seconds) / len(seconds)

    return timer


def _renew_library(path: Path) -> None:
    """The daemon remembers files by their content. A loader ignores what follows a library's end."""
    with path.open("ab") as library:
        library.write(uuid.uuid4().bytes)


def _renew_archive(path: Path) -> None:
    """The text of an error message changes, so the linked library is new too."""
    with tarfile.open(path) as archive:
        member = archive.getmember("lib0.o")
        code = archive.extractfile(member).read()
    at = code.index(b"Mismatched ") + len(b"Mismatched ")
    code = code[:at] + uuid.uuid4().hex[:8].encode() + code[at + 8 :]
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(member, io.BytesIO(code))


def _transfer(upward: bool, port: int) -> Timer:
    data = np.random.default_rng(0).integers(0, 256, _TRANSFER_BYTES, np.uint8)

    def timer() -> float:
        remote = tvm.runtime.empty(data.shape, "uint8", tvm_peer.connect(port).cpu())
        began = time.perf_counter()
        remote.copyfrom(data)
        turned = time.perf_counter()
        back = remote.numpy()
        ended = time.perf_counter()
        assert np.array_equal(back, data)
        return turned - began if upward else ended - turned

    return timer
