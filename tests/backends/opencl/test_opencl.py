"""What is particular to OpenCL: on PoCL, and on Windows on Intel's runtime."""

import os
import platform
import subprocess
import sys
import time

import numpy as np
import pytest

from arenad.client import Candidate, InvalidArgument, KernelFault, LaunchError, LocalMemory, SessionTimeout
from fixtures.harness import MiB, wait_until_quiet
from fixtures.kernels import assert_device_works, assert_session_works
from fixtures.needs import need_opencl, need_pocl

X86_64 = platform.machine() == "x86_64"
REVERSE = """kernel void k(global int *data, local int *tile) {
    int i = get_local_id(0);
    tile[i] = data[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    data[get_global_id(0)] = tile[get_local_size(0) - 1 - i];
}"""


@pytest.fixture
def session(daemon):
    need_opencl()
    with daemon.client.session("opencl:0") as session:
        yield session
    assert_device_works(daemon.client, "opencl:0")


def test_grid_counts_blocks_along_each_axis(session):
    source = """kernel void k(global int *o) {
        for (int d = 0; d < 3; d++) o[d] = get_global_size(d), o[3 + d] = get_local_size(d);
    }"""
    out = session.alloc(6, np.int32)
    session.compile(source).kernel("k").launch([out], grid=(2, 3, 5), block=(4, 2))
    assert out.download().tolist() == [8, 6, 5, 4, 2, 1]


def test_local_memory_is_an_argument(session):
    data = session.upload(np.arange(8, dtype=np.int32))
    session.compile(REVERSE).kernel("k").launch([data, LocalMemory(16)], grid=2, block=4)
    assert data.download().tolist() == [3, 2, 1, 0, 7, 6, 5, 4]


@pytest.mark.linux
def test_struct_and_vector_arguments_are_checked_by_size(session):
    source = (
        "typedef struct { int a; float b; } S; kernel void k(global float *o, S s, float2 v) { *o = s.a + s.b + v.y; }"
    )
    kernel, out = session.compile(source).kernel("k"), session.alloc((), np.float32)
    struct = np.array((1, 0.5), [("a", "i4"), ("b", "f4")])[()]
    kernel.launch([out, struct, np.complex64(10j)], grid=1, block=1)
    assert out.download() == 11.5
    for args in ([out, np.int32(1), np.complex64(0)], [out, struct, np.float32(0)]):
        with pytest.raises(InvalidArgument, match="8-byte value"):
            kernel.launch(args, grid=1, block=1)


def test_launch_that_the_device_cannot_do_is_refused_and_the_session_goes_on(session):
    kernel, data = session.compile(REVERSE).kernel("k"), session.alloc(8, np.int32)
    args = [data, LocalMemory(16)]
    for error, message, arguments, options in [
        (LaunchError, "too large", args, {"grid": 1, "block": 1 << 20}),
        (LaunchError, "too large", args, {"grid": 1, "block": (1024, 1024)}),
        (LaunchError, "more than", args, {"grid": (1 << 40, 1 << 40), "block": 1}),
        (LaunchError, "local memory", [data, LocalMemory(1024 * MiB)], {"grid": 1, "block": 1}),
        (InvalidArgument, "needs `grid`", args, {}),
        (InvalidArgument, "empty", args, {"grid": 0, "block": 4}),
        (InvalidArgument, "whole number", args, {"grid": (8 / 4,), "block": 4}),
        (InvalidArgument, "shared_bytes", args, {"grid": 1, "block": 1, "shared_bytes": 4}),
        (InvalidArgument, "takes LocalMemory", [data, data], {"grid": 1, "block": 1}),
    ]:
        with pytest.raises(error, match=message):
            kernel.launch(arguments, **options)
    fixed = session.compile("__attribute__((reqd_work_group_size(4, 1, 1))) kernel void k(void) {}").kernel("k")
    with pytest.raises(LaunchError, match=r"requires a block of \(4, 1, 1\)"):
        fixed.launch(grid=1, block=8)
    assert_session_works(session)


def test_source_with_no_kernel_loads(session):
    assert session.compile("int helper(void) { return 1; }").kernels == ()


@pytest.mark.linux
def test_division_by_zero_stays_legal(session):
    out = session.alloc(2, np.int32)
    kernel = session.compile("kernel void k(global int *out, int zero) { out[0] = 7 / zero; out[1] = 1; }").kernel("k")
    kernel.launch([out, np.int32(0)], grid=1, block=1)
    assert out.download()[1] == 1


@pytest.mark.linux
def test_endless_kernel_with_many_blocks_and_a_barrier_is_stopped_on_every_core(daemon, session):
    source = "kernel void k(volatile global int *o) { while (!o[0]) { o[1]++; barrier(CLK_GLOBAL_MEM_FENCE); } }"
    with pytest.raises(SessionTimeout):
        session.compile(source).kernel("k").launch([session.alloc(2, np.int32)], grid=100_000, block=8, timeout=0.1)
    session.close()
    wait_until_quiet(daemon.process)


@pytest.mark.linux
def test_fault_in_one_block_ends_the_others_that_spin(session):
    source = """kernel void k(volatile global int *o) {
        if (atomic_inc(o) == 0) { for (o[1] = 0; o[1] < 5000000;) o[1]++; o[100000] = 1; }
        for (;;) o[2]++; }"""
    with pytest.raises(KernelFault, match="offset 400000"):
        session.compile(source).kernel("k").launch([session.alloc(3, np.int32)], grid=64, block=1, timeout=150)
    session.close()


# What a kernel does with its stack decides how the guard enters it: by the file that a worker leaves beside its code.
STACK_USES = {
    "stackless": "",
    **({"pushes": '__asm__ volatile("mov $-1, %%rbx; mov $-1, %%r13" ::: "rbx", "r13");'} if X86_64 else {}),
    "any": "volatile int own[4]; own[o[1] & 3] = 1;",
}


@pytest.mark.linux
@pytest.mark.parametrize("use", STACK_USES)
@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [("for (;;) o[1]++;", SessionTimeout, "timeout"), ("o[100000] = 1;", KernelFault, "offset 400000")],
    ids=["hang", "fault"],
)
def test_mistake_in_a_late_block_of_a_late_timed_run_is_contained(daemon, use, mistake, error, message):
    need_pocl()
    name = f"late_{use}_{error.__name__}"
    source = f"""kernel void {name}(volatile global int *o) {{
        {STACK_USES[use]}
        if (get_group_id(0) == 5000 && ++o[0] == 5) {{ {mistake} }}
    }}"""
    for _ in range(2):  # The second time, the same code must run again, on the same threads.
        with daemon.client.session("opencl:0") as session:
            kernel, out = session.compile(source).kernel(name), session.alloc(2, np.int32)
            kernel.launch([out], grid=100_000, block=1)
            assert out.download()[0] == 1
            marks = [path.suffix for path in daemon.scratch.glob(f"pocl/*/*/{name}/*/{name}.so.*")]
            assert marks == ([] if use == "any" else [f".{use}"])
            with pytest.raises(error, match=message):
                kernel.benchmark([out], grid=100_000, block=1, timeout=1 if error is SessionTimeout else 60)
    wait_until_quiet(daemon.process)
    assert_device_works(daemon.client, "opencl:0")


@pytest.mark.linux
def test_overrun_of_a_private_array_in_a_late_timed_run_is_contained(session):
    source = """kernel void k(global int *runs) {
        int own[8];
        volatile int *p = own;
        for (int i = 0, n = get_group_id(0) == 5000 && ++*runs == 5 ? 1000 : 8; i < n; i++) p[i] = 7;
    }"""
    with pytest.raises(KernelFault, match="overran an array on its stack"):
        session.compile(source).kernel("k").benchmark([session.alloc(1, np.int32)], grid=10_000, block=1)
    session.close()


@pytest.mark.linux
def test_each_block_shape_is_compiled_by_a_worker_not_by_the_daemon(start_daemon):
    need_pocl()
    daemon = start_daemon({"backends": ["opencl"]})
    source = f"kernel void k(global long *o) {{ o[get_global_id(0)] = {time.time_ns()}; }}"
    with daemon.client.session("opencl:0") as session:
        kernel, out = session.compile(source).kernel("k"), session.alloc(1 << 17, np.int64)
        for grid, block in [(1, 2), (1, 4), (1 << 15, 4), ((1, 1), (2, 3))]:
            kernel.launch([out], grid=grid, block=block)
        session.compile(source + "// The same program to PoCL.").kernel("k").launch([out], grid=1, block=8)
        # A linker's own output is executable, and the copies that the daemon writes for a worker are not.
        libraries = list(daemon.scratch.glob("pocl/*/*/k/*goffs0*/k.so"))
        assert [library.stat().st_mode & 0o111 for library in libraries] == [0] * 5


@pytest.mark.parametrize("env", [{}, {"POCL_WORK_GROUP_SPECIALIZATION": "0"}], ids=["default", "unspecialized"])
@pytest.mark.linux
def test_sweep_never_runs_the_code_that_it_left_unbuilt(start_daemon, env):
    need_pocl()
    daemon = start_daemon({"backends": ["opencl"]}, env=env)
    source = f"""constant long unique = {time.time_ns()};
    int value(void);
    #ifndef UNLINKED
    int value(void) {{ return unique ? 7 : 0; }}
    #endif
    kernel void k(global int *o) {{ *o = value(); }}"""
    candidates = [Candidate(grid=grid, block=block) for grid, block in [(1, 4), (1 << 15, 4), ((1, 1), (2, 3))]]
    candidates.append(Candidate(grid=1, block=4, defines={"UNLINKED": 1}))
    out = np.zeros(1, np.int32)
    results = daemon.client.sweep("opencl:0", source, "k", [out], candidates, expect={0: out + 7}, timed=False)
    assert {result.index: result.status for result in results} == {0: "ok", 1: "ok", 2: "ok", 3: "compile_error"}
    with daemon.client.session("opencl:0") as session:
        session.compile(source).kernel("k").launch([buffer := session.upload(out)], grid=1, block=8)
        assert buffer.download() == 7


@pytest.mark.linux
def test_binary_from_pyopencl_loads_and_a_cut_one_is_refused(session, tmp_path):
    script = (
        "import sys, pyopencl as cl; context = cl.Context(cl.get_platforms()[0].get_devices()[:1]);"
        "sys.stdout.buffer.write(cl.Program(context, sys.argv[1]).build().binaries[0])"
    )
    env = os.environ | {"POCL_CACHE_DIR": str(tmp_path), "PYOPENCL_NO_CACHE": "1"}
    binary = subprocess.run([sys.executable, "-c", script, REVERSE], env=env, capture_output=True, check=True).stdout
    kernel, data = session.load(binary).kernel("k"), session.upload(np.arange(4, dtype=np.int32))
    kernel.launch([data, LocalMemory(16)], grid=1, block=4)
    assert data.download().tolist() == [3, 2, 1, 0]
    with pytest.raises(InvalidArgument, match="takes 2 arguments"):
        kernel.launch([data], grid=1, block=4)
    for length in (60, len(binary) // 2):
        with pytest.raises(InvalidArgument, match="does not load"):
            session.load(binary[:length])
