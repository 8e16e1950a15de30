"""Protobuf's encoding by hand, for where its library costs more than the work: launches, and bulk data.

The library copies a message's data at every level of nesting. Here a "head" is all that comes before the data, so the
data is copied once. A head and its data are an ordinary message, and a peer needs none of this.

A launch in a batch, as in benchmarks/beside_tvm.py, costs the client 8 us of CPU time this way, and 13 us through the
library (upb, with the kernel's and the buffers' parts built once). With the daemon's share that is 51 us against 56:
the library takes 1.10 times as long (quartiles 1.06 to 1.14, in two runs of 100 interleaved rounds).
"""

from arenad.v1 import arenad_pb2 as pb

_SHORT = [bytes([number]) for number in range(0x80)]
_LONGEST_HEAD = 80
# Smaller messages are left to the library.
BULK_BYTES = 64 << 10

# Tags: a field's number, times 8, plus 2 if a length follows.
REQUEST_COMMAND, COMMAND_LAUNCH, LAUNCH_ARGUMENT, ARGUMENT_SCALAR = b"\x12", b"\x5a", b"\x1a", b"\x12"
REQUEST_MORE = pb.Request(more=True).SerializeToString()
REPLY_DONE = pb.Reply(done=True).SerializeToString()


def varint(number: int) -> bytes:
    if number < 0x80:
        return _SHORT[number]
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field(tag: bytes, head: bytes, rest: int = 0) -> bytes:
    """A message as a field of another. `rest` bytes of it are still to follow."""
    return tag + varint(len(head) + rest) + head


def write_head(buffer: int, offset: int, size: int) -> bytes:
    """Of Request{commands: [Command{write: Write{buffer, offset, data}}]}."""
    write = b"\x08%b\x10%b\x1a%b" % (varint(buffer), varint(offset), varint(size))
    return field(REQUEST_COMMAND, field(b"\x1a", write, size), size)


def split_write(request: bytes) -> tuple[int, int, memoryview] | None:
    """The buffer, offset and data of a request that is just REQUEST_MORE, `write_head` and data. Else None."""
    if len(request) < BULK_BYTES or len(numbers := _numbers(request, 12)) < 12:
        return None
    buffer, offset, size = numbers[7::2]
    data = _after(REQUEST_MORE + write_head(buffer, offset, size), size, request)
    return None if data is None else (buffer, offset, data)


def data_head(command: int, size: int) -> bytes:
    """Of Reply{results: [Result{command, data}]}."""
    return field(b"\x12", b"\x08%b\x12%b" % (varint(command), varint(size)), size)


def split_data(reply: bytes) -> tuple[int, memoryview] | None:
    """The command and data of a reply that is just `data_head` and data. Else None."""
    if len(reply) < BULK_BYTES or len(numbers := _numbers(reply, 6)) < 6:
        return None
    command, size = numbers[3::2]
    data = _after(data_head(command, size), size, reply)
    return None if data is None else (command, data)


def _numbers(message: bytes, most: int) -> list[int]:
    """Tags, lengths and integers are all varints. These are only a guess at a head, which `_after` then checks."""
    numbers: list[int] = []
    number = shift = 0
    for byte in message[:_LONGEST_HEAD]:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number % (1 << 64))
            if len(numbers) == most:
                break
            number = shift = 0
    return numbers


def _after(head: bytes, size: int, message: bytes) -> memoryview | None:
    return memoryview(message)[len(head) :] if len(message) == len(head) + size and message.startswith(head) else None
