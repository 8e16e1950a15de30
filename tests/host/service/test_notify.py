"""`arenad serve` under a service manager that speaks systemd's protocol."""

import secrets
import socket

import pytest

pytestmark = pytest.mark.linux


@pytest.mark.parametrize("abstract", [False, True])
def test_manager_hears_ready_then_pings_then_stopping(start_daemon, tmp_path, abstract):
    name = f"@arenad-test-{secrets.token_hex(8)}" if abstract else str(tmp_path / "socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name.replace("@", "\0", 1) if abstract else name)
        manager.settimeout(60)

        def next_news():
            while (text := manager.recv(4096).decode()) == "WATCHDOG=1":
                pass
            return text

        daemon = start_daemon(env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": 4_000_000})
        assert next_news() == f"READY=1\nSTATUS=Serving cpu:0 at {daemon.address}"
        assert manager.recv(4096) == b"WATCHDOG=1"
        assert "NOTIFY_SOCKET" not in daemon.process.environ()
        daemon.supervisor.terminate()
        assert next_news().startswith("STOPPING=1")
        assert daemon.supervisor.wait(30) == 0
