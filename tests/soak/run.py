"""Runs thousands of sessions with every kind of ending against one daemon, and checks that nothing grows.

Sessions run in rounds that each have the same mix. Between rounds, once both are quiet, the daemon and a long-lived
client process are measured. If something seems to grow, the run goes on for up to as many sessions again, since only
time tells a pool's single step from a leak. It writes summary.json and soak.png, and exits 1 if any target is missed.
"""

import argparse
import itertools
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import psutil

from arenad.client import ArenadError
from arenad.server.frontends.grpc.kept_streams import KEPT_SECONDS
from fixtures.harness import Daemon, only_pocl, wait_for
from soak.clients import kill_a_client, start_clients
from soak.growth import judge, measure, plot
from soak.sessions import KINDS, PATIENCE

ROUND = 200
# Every bounded store has to fill first. The slowest is the daemon's memory of its last 1024 endings.
WARM_UP = 1200
_FEWEST_SESSIONS = WARM_UP + 5 * ROUND
_KILLED = "killed"
_TROUBLE_IN_THE_LOG = ("command_failed", "thread_failed", "alarm_failed", "release_failed", "audit_drift", "restarting")


def plan_rounds(devices, seed):
    """Yields each round's sessions, without end. The first of each is the client that is killed."""
    chance = random.Random(seed)
    mix = [(name, device) for device in devices for name, kind in KINDS.items() for _ in range(kind.share(device))]
    assert len(mix) == 100 * len(devices), "the shares of each back end must add up to 100"
    mix *= ROUND // len(mix)
    for device in itertools.cycle(devices):
        others = chance.sample(mix, len(mix))
        others.remove(("untidy", device))
        yield [(*session, chance.getrandbits(31)) for session in [(_KILLED, device), *others]]


class Soak:
    def __init__(self, daemon):
        self._daemon = daemon
        self._process = daemon.process
        self._began = time.monotonic()
        self.boot_id = daemon.boot_id
        self.kinds = Counter()
        self.samples = []
        self.failures = []

    def run(self, rounds, clients, wanted, deadline):
        for (_, device, _), *sessions in rounds:
            clients.begin(sessions)
            kill_a_client(self._daemon, device)
            self.failures += clients.finish(deadline)
            self.kinds.update([_KILLED, *(kind for kind, _, _ in sessions)])
            assert self._daemon.boot_id == self.boot_id, "the daemon restarted"
            wait_for(lambda: not self._daemon.client.status().sessions, "every session to be released", PATIENCE)
            time.sleep(KEPT_SECONDS)  # Kept streams hold threads until then, and no status shows them.
            self._sample(clients)
            growing = not all(growth.met for growth in self.growths())
            if self.kinds.total() >= (2 * wanted if growing else wanted):
                return

    def growths(self):
        warm = [sample for sample in self.samples if sample["sessions"] >= WARM_UP]
        return judge(warm) if len(warm) >= 3 else []

    def _sample(self, clients):
        sample = {
            "sessions": self.kinds.total(),
            "seconds": round(time.monotonic() - self._began, 1),
            "daemon": measure(self._process),
            "client": measure(clients.process),
        }
        self.samples.append(sample)
        if sample["sessions"] % 1000 == 0:
            print(f"{sample['sessions']} sessions in {sample['seconds']:.0f} s", flush=True)

    def checks(self, wanted):
        """Each is whether it was met, and its figures."""
        status, due = self._daemon.client.status(), Counter()
        for name, count in self.kinds.items():
            due["disconnect" if name == _KILLED else KINDS[name].ending] += count
        endings = Counter(status.endings)
        trouble = {name: len(events) for name in _TROUBLE_IN_THE_LOG if (events := self._daemon.events(name))}
        mismatch = "" if endings == due else f", not {dict(sorted(due.items()))}"
        return [
            (self.kinds.total() >= wanted, f"sessions: {self.kinds.total()} (target: {wanted} or more)"),
            (due["launch_timeout"] >= wanted // 10, f"hangs: {due['launch_timeout']} (target: {wanted // 10} or more)"),
            (due["fault"] >= wanted // 10, f"faults: {due['fault']} (target: {wanted // 10} or more)"),
            (not self.failures, f"wrong answers, wrong errors and other failures: {len(self.failures)}"),
            (not mismatch, f"the daemon's endings: {dict(endings)}{mismatch}"),
            (status.boot_id == self.boot_id, f"restarts: {status.restarts}"),
            (not any(asdict(status.totals).values()), f"still held: {asdict(status.totals)}"),
            (not trouble, f"trouble in the daemon's log: {trouble or 'none'}"),
            *((growth.met, str(growth)) for growth in self.growths()),
        ]


def soak(out, sessions, clients, seed, seconds):
    """Returns the summary."""
    deadline = time.monotonic() + seconds
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="arenad-soak-") as folder:
        env, devices = only_pocl(Path(folder, "vendors")), ["cpu:0", "opencl:0"]
        if not any(env["OCL_ICD_VENDORS"].iterdir()):
            devices.remove("opencl:0")
            print("PoCL is not installed (pocl-opencl-icd), so every session runs on cpu:0.")
        config = {"backends": [device.partition(":")[0] for device in devices]}
        with Daemon(Path(folder, "state"), config, env) as daemon, start_clients(daemon, clients) as tuners:
            run = Soak(daemon)
            try:
                run.run(plan_rounds(devices, seed), tuners, sessions, deadline)
            except (AssertionError, ArenadError, psutil.Error) as error:
                run.failures.append(f"the run was cut short: {error}")
            finally:
                shutil.copy(daemon.log_file, out / "daemon.log")
            checks = run.checks(sessions)

    title = f"{run.kinds.total():,} sessions from {clients} clients on {' and '.join(devices)}, seed {seed}"
    growths = run.growths()
    (out / "soak.png").unlink(missing_ok=True)
    if growths:
        plot(run.samples, WARM_UP, growths, title, out / "soak.png")
    summary = {
        "title": title,
        "devices": devices,
        "warm_up": WARM_UP,
        "met": [text for met, text in checks if met],
        "missed": [text for met, text in checks if not met],
        "failures": run.failures,
        "kinds": dict(sorted(run.kinds.items())),
        "growth": [asdict(growth) for growth in growths],
        "samples": run.samples,
    }
    (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    return summary


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/soak"), help="the folder for the results")
    parser.add_argument("--sessions", type=int, default=10_000, help=f"in rounds of {ROUND}; {WARM_UP} are the warm-up")
    parser.add_argument("--clients", type=int, default=16, help="each has one session at a time")
    parser.add_argument("--seed", type=int, default=0, help="for the order of the sessions, and their data")
    parser.add_argument("--seconds", type=float, default=1800, help="a run that takes longer is cut short, and fails")
    options = parser.parse_args(arguments)
    if options.sessions < _FEWEST_SESSIONS:
        parser.error(f"--sessions must be {_FEWEST_SESSIONS} or more, to leave enough samples after the warm-up.")
    if not 1 <= options.clients <= 32:
        parser.error("--clients must be from 1 to 32, to stay clear of the daemon's limit on sessions.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemon is stopped on the way out
    summary = soak(**vars(options))
    print(f"\n{summary['title']}")
    for label, lines in (("met", summary["met"]), ("MISSED", summary["missed"]), ("failed", summary["failures"][:20])):
        for line in lines:
            print(f"  {label:7}{line}")
    print(f"The figures, the plot and the daemon's log are in {options.out}.")
    return 1 if summary["missed"] else 0


if __name__ == "__main__":
    sys.exit(main())
