"""A daemon whose process lives on after its shutdown, so that the OS can be asked what the shutdown released.

Takes `--config FILE`. SIGUSR1 shuts it down, and SIGTERM ends the process.
"""

import os
import signal
import sys
from pathlib import Path

from arenad.server import system
from arenad.server.backends.printing import KernelOutput
from arenad.server.host.access.credentials import read_access
from arenad.server.host.config.file import load_config
from arenad.server.host.observing.logs import Logs
from arenad.server.host.processes.daemon import Daemon
from arenad.server.host.processes.messages import History, Start
from arenad.server.host.processes.state import run_folder
from arenad.shared.local_token import state_dir

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
config, cache = load_config(Path(sys.argv[2])), state_dir() / "cache"
cache.mkdir(exist_ok=True)
with run_folder(state_dir()) as folder:
    (folder / "lingering").mkdir()
    output = KernelOutput(system.NativeOutput().take)
    log = Logs(config.log).log
    start = Start(config, config.listen, read_access(config), "lingering", folder / "lingering", cache, History())
    daemon = Daemon(start, output, log, print)
    log.info("serving", address=str(daemon.address))
    if signal.sigwait([signal.SIGUSR1, signal.SIGTERM]) == signal.SIGUSR1:
        log.info("stopped", all_released=daemon.shut_down())
        signal.sigwait([signal.SIGTERM])
os._exit(0)
