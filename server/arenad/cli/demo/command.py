"""`arenad demo`: a tuning loop over gRPC, with everything going wrong that can."""

import contextlib
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from arenad.cli.demo.matmul import Candidate, Problem, candidates
from arenad.cli.demo.victim import kill_a_client
from arenad.cli.exits import fail
from arenad.cli.private import PrivateDaemon, private_daemon
from arenad.cli.tables import make_table
from arenad.client import Client, CompileError, Device, KernelFault, SessionTimeout, Timing, Totals
from arenad.server.core.units import format_bytes

_TIMEOUT = 1.5


@dataclass(frozen=True)
class _Result:
    candidate: Candidate
    status: str
    detail: str = ""
    timing: Timing | None = None


def run() -> None:
    console = Console(highlight=False, markup=False)
    console.print("Starting a private daemon...")
    with private_daemon({}) as daemon:
        before = daemon.client.status()
        device = _choose(before.devices)
        problem = Problem(device)
        console.print(f"It is at {daemon.client.address}, with boot ID {before.boot_id}.")
        console.print(f"Tuning a {problem.size} x {problem.size} matrix multiply on {device.id}, {device.name}.\n")
        results = _tune(daemon, problem, console)
        after = daemon.client.status()

    _rank(results, problem, console)
    totals, same = after.totals, after.boot_id == before.boot_id
    console.print(
        f"\nThe daemon now holds {totals.sessions} sessions, {totals.buffers} buffers "
        f"({format_bytes(totals.buffer_bytes)}) and {totals.modules} modules."
    )
    console.print(f"Its boot ID is {'still' if same else 'now'} {after.boot_id}: {after.restarts} restarts.")
    if surprises := [result for result in results if result.status != result.candidate.expected]:
        fail(f"{surprises[0].candidate} gave {surprises[0].status}, not {surprises[0].candidate.expected}.")
    if not same or totals != Totals(0, 0, 0, 0):
        fail("the daemon restarted, or did not release everything. Run `arenad doctor`.")


def _choose(devices: list[Device]) -> Device:
    """Endless and crashing kernels go only where the guard contains them, and so never to a GPU."""
    safe = [device for device in devices if device.kind == "cpu" and device.guarded]
    if not safe:
        fail("no CPU device has a working guard here. `arenad doctor` says why.")
    return max(safe, key=lambda device: device.id.startswith("opencl"))


def _tune(daemon: PrivateDaemon, problem: Problem, console: Console) -> list[_Result]:
    space, results = candidates(), []
    columns = (TextColumn("{task.description:<28}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("", total=len(space))
        for index, candidate in enumerate(space):
            if index == len(space) // 2:
                progress.update(task, description="killing a client")
                console.print(kill_a_client(daemon, problem.device))
            progress.update(task, description=str(candidate))
            results.append(result := _try(daemon.client, problem, candidate))
            if result.status != "ok":
                console.print(f"{result.status}: {candidate}: {result.detail}")
            progress.advance(task)
        progress.update(task, description="done")
    return results


def _try(client: Client, problem: Problem, candidate: Candidate) -> _Result:
    with contextlib.closing(client.session(problem.device)) as session:
        try:
            kernel, args, geometry = problem.set_up(session, candidate)
            kernel.launch(args, timeout=_TIMEOUT, **geometry)
            error = np.abs(args[0].download() - problem.answer).max()
            if not error < 1e-2:  # This way round, NaN is wrong too.
                return _Result(candidate, "wrong_answer", f"off by up to {error:.3g}.")
            return _Result(candidate, "ok", timing=kernel.benchmark(args, timeout=_TIMEOUT, **geometry))
        except CompileError as error:
            return _Result(candidate, "compile_error", str(error))
        except SessionTimeout as error:
            return _Result(candidate, "timeout", str(error))
        except KernelFault as error:
            return _Result(candidate, "crash", str(error))


def _rank(results: list[_Result], problem: Problem, console: Console) -> None:
    timed = sorted(((r.timing, r.candidate) for r in results if r.timing), key=lambda pair: pair[0].median_ms)
    rows: list[list[object]] = [
        [rank, candidate, "ok", f"{t.median_ms:.3f}", f"{problem.flops / t.median_ms / 1e6:.1f}", f"{t.noise:.1%}"]
        for rank, (t, candidate) in enumerate(timed, 1)
    ]
    rows += [["-", result.candidate, result.status] for result in results if not result.timing]
    console.print("\nRanking")
    console.print(make_table(["", "candidate", "status", "median ms", "GFLOP/s", "noise"], rows))
