"""OpenCL buffers, of two kinds."""

import contextlib

import pyopencl as cl

from arenad.server.backends.hostmemory import HostBuffer
from arenad.server.backends.opencl.driver import poisoning, refusing
from arenad.server.backends.slack import DEVICE_SLACK_BYTES, Slack
from arenad.server.core.errors import QuotaExceeded

_PIECE = 1 << 20
_COPY_FAILED = "the device failed during a copy"


def slack_bytes(device: cl.Device) -> int:
    """On each side of a `DeviceBuffer`."""
    return max(DEVICE_SLACK_BYTES, device.mem_base_addr_align // 8)


class SharedBuffer:
    """On PoCL's CPU devices: fenced pages of our own, which the driver uses in place.

    Copies bypass the driver, whose threads may all be busy with another session's kernel.
    """

    def __init__(self, context: cl.Context, host: HostBuffer) -> None:
        try:
            with refusing("a buffer", QuotaExceeded):
                flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
                self.memory = cl.Buffer(context, flags, hostbuf=host.view())
        except BaseException:
            host.close()
            raise
        self.host = host
        self.size = host.size

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self.host.write(offset, data)

    def read(self, offset: int, size: int) -> bytes:
        return self.host.read(offset, size)

    def fill(self, pattern: bytes) -> None:
        self.host.fill(pattern)

    def close(self) -> None:
        try:
            self.memory.release()
        finally:
            self.host.close()


class DeviceBuffer:
    """Everywhere else: the driver's own memory. A kernel gets a sub-buffer, which leaves slack on both sides.

    OpenCL leaves it undefined to use a buffer and its sub-buffer at once. Every call here waits, so that never happens.
    """

    def __init__(self, queue: cl.CommandQueue, size: int) -> None:
        self._queue = queue
        self.size = size
        self._before = margin = slack_bytes(queue.device)
        self.slack = Slack(margin, size, margin)
        with contextlib.ExitStack() as made, refusing("a buffer", QuotaExceeded):
            self._whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, margin + size + margin)
            made.callback(self._whole.release)
            self.memory = self._whole.get_sub_region(margin, size or 1)
            made.callback(self.memory.release)
            self._fill(b"\0")  # Many drivers find the memory only now.
            self._releases = made.pop_all()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if data:
            with poisoning(_COPY_FAILED):
                cl.enqueue_copy(self._queue, self._whole, data, dst_offset=self._before + offset)

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        with poisoning(_COPY_FAILED):
            cl.enqueue_copy(self._queue, data, self._whole, src_offset=self._before + offset)
        return bytes(data)

    def read_slack(self) -> list[bytes]:
        return [self.read(side.start, len(side)) for side in self.slack.sides]

    def fill(self, pattern: bytes) -> None:
        with poisoning(_COPY_FAILED):
            self._fill(pattern)

    def close(self) -> None:
        del self._queue
        self._releases.close()

    def _fill(self, pattern: bytes) -> None:
        if not self.size:
            return
        if len(pattern) in (1, 2, 4, 8, 16, 32, 64, 128):
            cl.enqueue_fill_buffer(self._queue, self._whole, pattern, self._before, self.size).wait()
            return
        piece = pattern * max(1, _PIECE // len(pattern))
        for offset in range(0, self.size, len(piece)):
            self.write(offset, piece[: self.size - offset])
