"""Runs a kernel's guarded build, which can be stopped, and then undoes what it did."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from arenad.server.backends.cuda.buffers import Allocation, Region
from arenad.server.backends.cuda.driver import call, cu
from arenad.server.backends.cuda.image import Function, Image
from arenad.server.backends.cuda.launching import Shape
from arenad.server.backends.cuda.ptx.guarding import CONTROL, control_block
from arenad.server.backends.cuda.streams import SessionStreams
from arenad.server.core.arena import Arena, Kind
from arenad.server.core.errors import QuotaExceeded, Refusal
from arenad.server.core.units import format_bytes

_ALIGNMENT = 256
# A guarded build that spills more than this beyond the plain one may be slower than the guard's allowance.
_MOST_EXTRA_LOCAL_BYTES = 128


class Unscreenable(Exception):
    """Says why the kernel runs unguarded."""


def guarded_function(image: Image, symbol: str, plain: Function, shape: Shape) -> Function:
    function = image.function(symbol)
    if function.most_threads < math.prod(shape.block):
        raise Unscreenable("its guarded build needs too many registers for this block")
    if (extra := function.local_bytes - plain.local_bytes) > _MOST_EXTRA_LOCAL_BYTES:
        raise Unscreenable(f"its guarded build spills {format_bytes(extra)} more, and would be too slow to judge by")
    image.allow_shared(function, shape.shared_bytes)
    image.grow_stack(function)
    return function


def arm(streams: SessionStreams, plain: Image, guarded: Image, variables: Sequence[str]) -> None:
    """Gives the guarded build the plain one's variables as they now stand, and a flag that is down."""
    if not (control := guarded.variable(CONTROL)):
        raise Unscreenable("the driver cannot find the guard's own variable")
    pairs = [(guarded.variable(symbol), plain.variable(symbol)) for symbol in variables]
    _copy(
        streams,
        [(to.address, source.address, to.size) for to, source in pairs if to and source and to.size == source.size],
    )
    with streams.context.current():
        streams.stop_flag.cell.value = 0
        control.write(0, control_block(streams.stop_flag.address))


@contextlib.contextmanager
def undoing(streams: SessionStreams, arena: Arena, regions: Sequence[Region]) -> Iterator[None]:
    """Puts the regions back as they were. If the block ends the session instead, its teardown releases the copy."""
    places, total = [], 0
    for region in regions:
        places.append(total)
        total += -(-region.size // _ALIGNMENT) * _ALIGNMENT
    try:
        with arena.reserve(Kind.SCRATCH, total) as slot:
            start = slot.fill(Allocation(streams, total)).address
    except QuotaExceeded:
        raise Unscreenable("there is no room for a copy of the session's buffers, which screening needs") from None
    saved = [(start + place, region.address, region.size) for place, region in zip(places, regions, strict=True)]
    _copy(streams, saved)
    try:
        yield
    except Refusal:  # The kernel never ran.
        arena.release(slot)
        raise
    _copy(streams, [(original, copy, size) for copy, original, size in saved])
    arena.release(slot)


def _copy(streams: SessionStreams, copies: Sequence[tuple[int, int, int]]) -> None:
    """Each is a destination, a source and a size."""
    with streams.context.current():
        for to, source, size in copies:
            if size:
                call(cu.cuMemcpyDtoDAsync, to, source, size, streams.kernel_stream)
        call(cu.cuStreamSynchronize, streams.kernel_stream)
