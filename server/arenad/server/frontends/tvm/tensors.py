"""A TVM client's device memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from arenad.server.backends.cpu.tvm.packed import DataType, Place, Tensor
from arenad.server.core.errors import InvalidArgument, QuotaExceeded
from arenad.server.core.session import Session
from arenad.server.frontends.tvm.client_sessions import ClientSessions
from arenad.v1.conventions import CHUNK_BYTES

_ALIGNMENT = 128
_PAIR_OF_NIBBLES = b"\x22"  # 2 as an integer, and 1 as a float
_FLOATS: dict[tuple[int, int], type] = {
    (2, 16): np.float16,
    (2, 32): np.float32,
    (2, 64): np.float64,
    (4, 16): ml_dtypes.bfloat16,
    (10, 8): ml_dtypes.float8_e4m3fn,
    (11, 8): ml_dtypes.float8_e4m3fnuz,
    (12, 8): ml_dtypes.float8_e5m2,
    (13, 8): ml_dtypes.float8_e5m2fnuz,
}
_INTEGERS = {(kind, bits) for kind in (0, 1) for bits in (8, 16, 32, 64)}


@dataclass(frozen=True, slots=True)
class _Allocation:
    session: Session
    size: int


class Tensors:
    def __init__(self, client_sessions: ClientSessions) -> None:
        self._client_sessions = client_sessions
        self._allocations: dict[int, _Allocation] = {}

    def allocate(self, place: Place, size: int, alignment: int = 1) -> int:
        if not 0 <= alignment <= _ALIGNMENT or size < 0:
            raise InvalidArgument(
                f"{size} bytes cannot be aligned to {alignment}. Buffers are aligned to {_ALIGNMENT}."
            )
        if size >> 62:
            raise QuotaExceeded("the tensor is larger than any machine's memory. Check its shape.")
        session, handle = self._client_sessions.session(place), next(self._client_sessions.handles)
        session.allocate(handle, size)
        self._allocations[handle] = _Allocation(session, size)
        return handle

    def free(self, handle: int) -> None:
        self._find(handle).session.free(handle)
        del self._allocations[handle]

    def owner(self, tensor: Tensor, size: int | None = None) -> Session:
        """Checks that so many bytes from the tensor's offset, or else the whole tensor, lie in its allocation."""
        allocation = self._find(tensor.data)
        if (device := allocation.session.device) is not self._client_sessions.device(tensor.place):
            raise InvalidArgument(
                f"tensor {tensor.data} is on {device.info.id}, not on the device that the client names."
            )
        size = min(tensor.size, 1 << 64) if size is None else size
        if tensor.offset + size > allocation.size:
            raise InvalidArgument(
                f"{size} bytes at offset {tensor.offset} go past the end of a tensor of {allocation.size} bytes."
            )
        return allocation.session

    def read(self, tensor: Tensor, size: int) -> Iterator[bytes]:
        return self.owner(tensor, size).read(tensor.data, tensor.offset, size, CHUNK_BYTES)

    def write(self, tensor: Tensor, size: int, source: Callable[[int], bytes]) -> None:
        """`source` gives the next so many bytes."""
        session = self.owner(tensor, size)
        for start in range(0, size, CHUNK_BYTES):
            session.write(tensor.data, tensor.offset + start, source(min(CHUNK_BYTES, size - start)))

    def copy(self, source: Tensor, target: Tensor) -> None:
        self.owner(source), self.owner(target)
        if source.size != target.size:
            raise InvalidArgument(f"a tensor of {source.size} bytes cannot be copied to one of {target.size}.")
        pieces = self.read(source, source.size)
        self.write(target, target.size, lambda _: next(pieces))

    def fill_randomly(self, tensor: Tensor) -> None:
        """With numbers from 1 to 10, as TVM does, so that none is zero or subnormal in any type."""
        self.owner(tensor)
        generator = np.random.default_rng()
        self.write(tensor, tensor.size, lambda size: _random_bytes(generator, tensor.type, size))

    def _find(self, handle: int) -> _Allocation:
        if allocation := self._allocations.get(handle):
            return allocation
        raise InvalidArgument(f"this session has no tensor {handle}: it was freed, or never allocated here.")


def _random_bytes(generator: np.random.Generator, dtype: DataType, size: int) -> bytes:
    number = dtype.kind, dtype.bits
    if number not in _FLOATS and number not in _INTEGERS:
        return (_PAIR_OF_NIBBLES if dtype.bits == 4 else b"\1") * size  # true for a bool, and never zero
    values = generator.random(size * 8 // dtype.bits, np.float32) * 9 + 1
    return values.astype(_FLOATS.get(number) or f"<i{dtype.bits // 8}").tobytes()
