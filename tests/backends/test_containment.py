"""A kernel's mistake costs its own session, on cpu and on PoCL."""

import numpy as np
import pytest

from arenad.client import KernelFault
from fixtures.harness import MiB
from fixtures.kernels import assert_session_works, compile_common, launch, source_for


@pytest.fixture
def session(daemon, device):
    """Beside it is another, which must notice nothing."""
    with daemon.client.session(device) as bystander:
        kept = bystander.upload(np.arange(1000))
        with daemon.client.session(device) as session:
            yield session
        np.testing.assert_array_equal(kept.download(), np.arange(1000))
        assert_session_works(bystander)


@pytest.mark.parametrize("count", [1, 1000, 1024])
@pytest.mark.parametrize("beyond", [0, 1, 5000, 1 << 30])
def test_write_past_the_end_names_the_argument_and_offset(session, count, beyond):
    module = session.compile(source_for(session.device, "K(k)(G int *a, G int *b, long i) { a[0] = 1; b[i] = 1; }"))
    buffers = session.alloc(8, np.int32), session.alloc(count, np.int32)
    offset = 4 * (count + beyond)
    with pytest.raises(
        KernelFault, match=f"past the end of argument 1: at byte offset {offset} of .* {4 * count} bytes"
    ):
        launch(session, module, "k", *buffers, np.int64(count + beyond))


@pytest.mark.parametrize("count", [1, 1024])
@pytest.mark.parametrize("index", [-1, -5000, -(1 << 31)])
def test_write_before_the_start_names_the_offset(session, count, index):
    with pytest.raises(KernelFault, match=f"before the start of argument 0: at byte offset {4 * index} "):
        launch(session, compile_common(session), "poke", session.alloc(count, np.int32), np.int64(index))


@pytest.mark.parametrize(("address", "kind"), [(8, "null"), (0xDEAD000BEE0, "wild"), (-0x2152411021524110, "wild")])
def test_bad_pointer_is_a_fault(session, address, kind):
    with pytest.raises(KernelFault, match=f"kernel 'wild' used a {kind}"):
        launch(session, compile_common(session), "wild", np.int64(address))


def test_overrun_inside_memset_is_a_fault(session):
    module = session.compile(source_for(session.device, "K(k)(G char *out, long n) { __builtin_memset(out, 1, n); }"))
    with pytest.raises(KernelFault, match="past the end of argument 0"):
        launch(session, module, "k", session.alloc(100, np.int8), np.int64(MiB))


def test_overrun_of_a_private_array_is_a_fault(session):
    body = (
        "K(k)(G int *out, long n) { int a[8]; volatile int *p = a; for (long i = 0; i < n; i++) p[i] = 7; *out = *p; }"
    )
    with pytest.raises(KernelFault, match="overran an array on its stack"):
        launch(
            session, session.compile(source_for(session.device, body)), "k", session.alloc(1, np.int32), np.int64(MiB)
        )


def test_huge_private_array_is_a_fault(session):
    body = "K(k)(G int *out, long i) { volatile int a[50000000]; a[i] = 1; *out = a[i]; }"
    with pytest.raises(KernelFault, match="overflowed its stack"):
        launch(session, session.compile(source_for(session.device, body)), "k", session.alloc(1, np.int32), np.int64(0))


def test_flood_of_output_is_cut(daemon, session):
    body = 'K(k)(int n) { for (int i = 0; i < n; i++) printf("flooding line %d\\n", i); }'
    module = session.compile(source_for(session.device, body))
    launch(session, module, "k", np.int32(200_000))
    assert session.output.startswith("flooding line 0\n") and session.output.endswith("[output cut]\n")
    assert len(session.output) < 70_000
    launch(session, module, "k", np.int32(1))
    assert session.output.endswith("[output cut]\nflooding line 0\n")
    assert "flooding" not in daemon.log_file.read_text()


def test_null_pointer_that_the_compiler_can_see_is_a_fault(session):
    module = session.compile(source_for(session.device, "K(k)(void) { *(G float *)0 = 1; }"))
    with pytest.raises(KernelFault, match="null pointer"):
        launch(session, module, "k")


@pytest.mark.parametrize("operator", ["=", "+="])
def test_copy_that_overruns_both_its_buffers_by_one_is_a_fault(session, operator):
    body = f"K(k)(G float *out, G const float *in) {{ EACH(i, 1001) out[i] {operator} in[i]; }}"
    buffers = session.alloc(1000, np.float32), session.alloc(1000, np.float32)
    with pytest.raises(KernelFault, match=r"past the end of argument 0: at byte offset 400[0-3]"):
        launch(session, session.compile(source_for(session.device, body)), "k", *buffers)
