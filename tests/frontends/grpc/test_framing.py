"""What is encoded by hand is what protobuf's library makes of it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from arenad.v1 import arenad_pb2 as pb
from arenad.v1.framing import BULK_BYTES, REQUEST_MORE, data_head, split_data, split_write, write_head

HANDLES, OFFSETS = st.integers(0, (1 << 32) - 1), st.integers(0, (1 << 64) - 1)
SIZES = st.integers(BULK_BYTES, 3 << 20)
quick = settings(max_examples=50, deadline=None)


def data_of(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


@quick
@given(HANDLES, OFFSETS, SIZES)
def test_write_is_an_ordinary_request(buffer, offset, size):
    data = data_of(size)
    encoded = REQUEST_MORE + write_head(buffer, offset, size) + data
    command = pb.Command(write=pb.Write(buffer=buffer, offset=offset, data=data))
    assert pb.Request.FromString(encoded) == pb.Request(commands=[command], more=True)
    assert split_write(encoded) == (buffer, offset, data)
    assert split_write(encoded[:-1]) is None
    assert split_write(encoded + pb.Request(close=True).SerializeToString()) is None


@quick
@given(HANDLES, SIZES)
def test_data_is_an_ordinary_reply(command, size):
    data = data_of(size)
    encoded = data_head(command, size) + data
    assert pb.Reply.FromString(encoded) == pb.Reply(results=[pb.Result(command=command, data=data)])
    assert split_data(encoded) == (command, data)
    assert split_data(encoded + pb.Reply(done=True).SerializeToString()) is None


@quick
@given(st.binary(max_size=100))
def test_other_messages_are_left_to_the_library(start):
    assert split_write(start + b"\xff" * BULK_BYTES) is None
    assert split_data(start + b"\xff" * BULK_BYTES) is None
