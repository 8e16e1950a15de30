"""The real Kernel Tuner, with its kernels on a daemon."""

import contextlib
import importlib.metadata
import json
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest

from arenad.client import CompileError, InvalidArgument, Sweeper
from arenad.tuning import Unsupported, remote_kernel_tuner
from fixtures.harness import ARENAD, TOKEN, WINDOWS, Daemon, clean_environment
from fixtures.needs import need_pocl

if not WINDOWS:
    import kernel_tuner
    from kernel_tuner import run_kernel, tune_kernel
    from kernel_tuner.accuracy import AccuracyObserver, Tunable
    from kernel_tuner.observers import BenchmarkObserver
    from kernel_tuner.observers.register import RegisterObserver

    from doubles.standin import StandIn
    from fixtures.gpus import environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.linux,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:None of the tunable parameters", "ignore:Answer contains"),
]

N = 64
A = np.arange(N, dtype=np.float32)
WORK = """
    if (mode == 1) while (in[0] == 0) {}
    if (mode == 2) out[(long)in[1] << 40] = 1;
    out[i] = 2 * in[i] + (mode == 3);
"""
SOURCES = {
    "OpenCL": "__kernel void k(__global float *out, __global volatile float *in) { int i = get_global_id(0); %s }",
    "CUDA": "__global__ void k(float *out, volatile float *in) { int i = blockIdx.x * blockDim.x + threadIdx.x; %s }",
    "C": "float k(float *out, volatile float *in) { for (int i = 0; i < 64; i++) { %s } return 1.5f + mode; }",
}


@pytest.fixture(scope="module")
def everything(state, tmp_path_factory, no_real_gpu):
    need_pocl()
    gpu = StandIn(tmp_path_factory.mktemp("gpu"))
    with Daemon(state, {"backends": ["cpu", "opencl", "cuda"]}, environment(gpu)) as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def remote(everything):
    with remote_kernel_tuner(everything.client):
        yield everything
    everything.wait_until_empty()


def tune(lang="C", modes=(0,), source=None, **options):
    options = {"answer": [2 * A, None], "iterations": 2, "lang": lang, **options}
    space = {"block_size_x": [16], "mode": list(modes)}
    return tune_kernel("k", source or SOURCES[lang] % WORK, N, [np.zeros_like(A), A], space, **options)[0]


def errors(results):
    return [str(result.get("__error__", "")) for result in results]


@pytest.mark.parametrize("lang", SOURCES)
def test_configuration_that_hangs_or_crashes_is_one_failed_entry(everything, lang, capsys):
    with remote_kernel_tuner(everything.client, timeout=5):
        results = tune(lang, [0, 1, 4, 2, 5], metrics={"twice": lambda p: 2 * p["time"]})
        assert everything.client.status().totals.sessions == 0
    assert errors(results) == ["", "RuntimeFailedConfig", "", "RuntimeFailedConfig", ""]
    assert all(len(r["times"]) == 2 and r["twice"] == 2 * np.mean(r["times"]) > 0 for r in results[::2])
    assert "launch timeout" in capsys.readouterr().out


@pytest.mark.parametrize("lang", SOURCES)
def test_wrong_answer_ends_the_run_as_it_does_locally(remote, lang):
    with pytest.raises(RuntimeError, match=r"verification failed for: .*mode=3"):
        tune(lang, [0, 3, 4])
    remote.wait_until_empty()


@pytest.mark.parametrize("verify", [None, lambda answer, outputs, atol: np.allclose(answer[0], outputs[0])])
def test_kernel_that_is_right_only_at_first_is_wrong(remote, verify):
    source = "void k(float *out, float *in) { static int i; for (; i < 64; i++) out[i] = 2 * in[i]; }"
    with pytest.raises(RuntimeError, match="right at first, and wrong after it was timed"):
        tune(source=source, verify=verify)


def test_kernel_may_add_to_its_output_and_destroy_its_input_as_it_may_locally(remote):
    source = "void k(float *out, float *in) { for (int i = 0; i < 64; i++) out[i] += 2 * in[i], in[i] = 1; }"
    assert errors(tune(source=source)) == [""]


@pytest.mark.parametrize("lang", SOURCES)
def test_run_kernel_returns_the_outputs(remote, lang):
    out = np.zeros_like(A)
    results = run_kernel("k", SOURCES[lang] % WORK, N, [out, A], {"block_size_x": 16, "mode": 0}, lang=lang)
    assert np.array_equal(results, [2 * A, A]) and not out.any()


def test_c_function_gives_its_own_time_unless_it_returns_nothing(remote):
    assert [result["time"] for result in tune("C", [0, 4])] == [1.5, 5.5]
    (result,) = tune(source="void k(float *out, float *in) {}", answer=None)
    assert result["time"] > 0


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("output", "answer", "atol", "verdict"),
    [
        (f32(1000.0099), f32(1000), 1e-6, None),  # past the daemon's tolerance, and within Kernel Tuner's
        (f32(1000.0101), f32(1000), 1e-6, RuntimeError),
        (f32(0.5), f32(0), 0.5, None),
        (f32(0.50001), f32(0), 0.5, RuntimeError),
        (np.array([100001.0]), np.array([100000.0 - 5e-6]), 0, None),  # The output scales the tolerance.
        (np.array([100000.0 - 5e-6]), np.array([100001.0]), 0, RuntimeError),
        (np.int32([1000001]), np.int32([1000000]), 1e-6, None),
        (np.int32([11]), np.int32([10]), 1e-6, RuntimeError),
        (np.int32([10]), np.array([10.4]), 1e-6, RuntimeError),
        (f32(0.1), np.array([0.1]), 0, None),
        (f32(np.inf), np.array([1e300]), 1e-6, RuntimeError),
        (f32(np.nan), f32(1), 1e-6, RuntimeError),
        (f32(np.nan, 1), f32(np.nan, 1), 1e-6, None),
        (np.array([1.0]), f32(1), 1e-6, TypeError),
        (f32(1, 1), f32(1), 1e-6, ValueError),
        (np.asfortranarray(A.reshape(4, 16)), A, 1e-6, None),
        (np.asfortranarray(A.reshape(4, 16)), A.reshape(4, 16).T.ravel(), 1e-6, RuntimeError),
    ],
)
def test_answers_are_judged_as_kernel_tuner_judges_them(everything, output, answer, atol, verdict):
    source = "float k(char *out, char *in, int size) { while (size--) out[size] = in[size]; return 1; }"
    for place in (contextlib.nullcontext(), remote_kernel_tuner(everything.client)):
        args = [np.zeros_like(output), output, np.int32(output.nbytes)]
        with place, pytest.raises(verdict) if verdict else contextlib.nullcontext():
            options = {"answer": [answer, None, None], "atol": atol, "lang": "C"}
            assert errors(tune_kernel("k", lambda _: source, 1, args, {"x": [0]}, **options)[0]) == [""]


def test_verify_and_output_observers_see_the_outputs(remote):
    seen = []
    tune(modes=[0, 3], answer=None, verify=lambda answer, outputs: seen.append(outputs[0]) or True)
    assert np.array_equal(seen, [2 * A, 2 * A + 1])
    with pytest.raises(RuntimeError, match="verification failed"):
        tune(verify=lambda answer, outputs, atol: False)
    assert [r["error"] for r in tune(modes=[0, 3], observers=[AccuracyObserver("MAE")])] == [0, 1]


def test_tunable_arguments_and_answers_follow_the_configuration(remote):
    inputs = Tunable("mode", {0: A, 4: A + 1})
    answer = Tunable("mode", {0: [2 * A, None], 4: [2 * A + 2, None]})
    space = {"x": [1, 2], "mode": [0, 4]}
    results, _ = tune_kernel("k", SOURCES["C"] % WORK, N, [np.zeros_like(A), inputs], space, answer=answer)
    assert errors(results) == [""] * 4


@pytest.mark.parametrize("strategy", ["brute_force", "random_sample", "genetic_algorithm", "greedy_ils", "bayes_opt"])
def test_strategies_keep_their_budget_and_one_upload_serves_them(remote, strategy, monkeypatch):
    runs, real = [], Sweeper.run
    monkeypatch.setattr(Sweeper, "run", lambda self, candidates: runs.append(self) or real(self, candidates))
    closed = remote.client.status().endings.get("close", 0)
    options = {"max_fevals": 6} if strategy != "brute_force" else None
    if strategy in ("genetic_algorithm", "bayes_opt"):
        options["popsize"] = 4
    results = tune(modes=range(4, 12), strategy=strategy, strategy_options=options)
    assert all(result["time"] == 1.5 + result["mode"] for result in results)
    assert len({result["mode"] for result in results}) in (range(1, 7) if options else [8])
    assert remote.client.status().endings["close"] == closed + 1
    assert len(runs) == 1 or strategy not in ("brute_force", "random_sample")


def test_cache_file_resumes_and_a_mistake_is_not_cached(remote, tmp_path):
    generated = []

    def generate(params):
        generated.append(params["mode"])
        return SOURCES["C"] % WORK + ("nonsense" if params["mode"] == 6 else "")

    with pytest.raises(CompileError, match=r"(?s)mode=6.*nonsense"):
        tune(modes=[0, 2, 6], source=generate, cache="cache.json")
    generated.clear()
    assert errors(tune(modes=[0, 2, 4], source=generate, cache="cache.json")) == ["", "RuntimeFailedConfig", ""]
    cache = json.loads((tmp_path / "cache.json").read_text())
    assert generated == [4] and list(cache["cache"]) == ["16,0", "16,2", "16,4"]
    assert cache["device_name"] == next(d.name for d in remote.client.devices() if d.id == "cpu:0")


@pytest.mark.parametrize("lang", SOURCES)
def test_included_files_travel_with_the_source(remote, lang, tmp_path):
    files = {
        "near.h": '#pragma once\n#include "lib/deep/a.h"\n#define NEAR 1',
        "lib/deep/a.h": '#pragma once\n#include "../b.h"\n#include "../../near.h"',
        "lib/b.h": "#define B 1",
        "far/b.h": "#define FAR 1",
        "named.h": "#define NAMED 1",
        "second.cuh": "enum { second = mode };",
        "main.c": '#include "near.h"\n#include <b.h>\n#define FILE_NAME "named.h"\n#include FILE_NAME\n'
        '#include "second.cuh"\n'
        + SOURCES[lang]
        % "out[i] = 2 * in[i] * NEAR * B * FAR * NAMED * (second == mode) * (__LINE__ == 6);",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert errors(tune(lang, [0, 4], ["main.c", "second.cuh"], compiler_options=["-I", "far"])) == ["", ""]
    assert not list(tmp_path.glob("temp_*"))


@pytest.mark.parametrize("lang", ["CUDA", "cupy", "nvcuda"])
def test_cuda_templates_shared_and_constant_memory_and_registers(remote, lang):
    source = """
    __constant__ float weight[1];
    template <typename T> __global__ void k(T *out, T *in) {
        extern __shared__ float tile[];
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        tile[threadIdx.x] = in[i];
        __syncthreads();
        out[i] = weight[0] * tile[threadIdx.x];
    }"""
    problem = ("k<float>", source, N, [np.zeros_like(A), A])
    smem_args = {"size": lambda p: p["block_size_x"] * p["each"]}
    memory = {"lang": lang, "cmem_args": {"weight": f32(2)}, "smem_args": smem_args}
    space = {"block_size_x": [16], "each": [4, 1 << 20]}
    results, env = tune_kernel(*problem, space, answer=[2 * A, None], observers=[RegisterObserver()], **memory)
    assert errors(results) == ["", "RuntimeFailedConfig"] and results[0]["num_regs"] > 0
    assert env["compute_capability"] == "86"
    assert np.array_equal(run_kernel(*problem, {"block_size_x": 16, "each": 4}, **memory)[0], 2 * A)


def test_configuration_that_asks_too_much_is_skipped_and_a_wrong_name_is_not(remote):
    body = "volatile float tile[1 << mode]; tile[i] = in[i]; out[i] = 2 * tile[i];"
    assert errors(tune("CUDA", [6, 20], SOURCES["CUDA"] % f"__shared__ {body}")) == ["", "CompilationFailedConfig"]
    assert errors(tune("OpenCL", [6, 26], SOURCES["OpenCL"] % f"__local {body}")) == ["", "RuntimeFailedConfig"]
    with pytest.raises(InvalidArgument, match="other"):
        tune(source="float other(float *out, float *in) { return 1; }")


def test_unsupported_features_are_named(remote):
    class Stopwatch(BenchmarkObserver):
        def before_start(self): ...
        def get_results(self): ...

    class DeviceArray:
        dtype = A.dtype

    for said, options in {
        "textures": {"lang": "CUDA", "texmem_args": {"t": A}},
        "Stopwatch": {"observers": [Stopwatch()]},
        "HIP": {"lang": "HIP", "source": SOURCES["CUDA"] % ""},
        "FORTRAN": {"lang": "fortran", "source": "subroutine k()\nend"},
        "gfortran": {"compiler": "gfortran"},
        "drives a GPU": {"source": "#include <cuda.h>\n" + SOURCES["C"] % ""},
        "parallel": {"parallel": True},
        "platform=1": {"lang": "OpenCL", "platform": 1},
        "cmem_args": {"cmem_args": {"w": A}},
    }.items():
        with pytest.raises(Unsupported, match=said):
            tune(**options)
    with pytest.raises(Unsupported, match="DeviceArray cannot be sent"):
        tune_kernel("k", lambda _: "", 1, [DeviceArray()], {"x": [1]}, lang="C")


def test_other_release_is_refused_and_everything_is_put_back(everything, monkeypatch):
    from kernel_tuner.runners import sequential

    def patched():
        return [dict(vars(kernel_tuner.core)), dict(vars(sequential)), sys.modules.get("kernel_tuner.runners.parallel")]

    before = patched()
    with (
        pytest.raises(InvalidArgument, match="cpu:0 cannot run OPENCL"),
        remote_kernel_tuner(everything.client, "cpu:0"),
    ):
        tune("OpenCL")
    assert patched() == before
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.50.0")
    with pytest.raises(Unsupported, match=r"1\.50\.0 is installed"), remote_kernel_tuner(everything.client):
        pass


# ---- arenad run ----


def arenad_run(tmp_path, script, *words, **env):
    (tmp_path / "scripts").mkdir(exist_ok=True)
    (tmp_path / "scripts/job.py").write_text(textwrap.dedent(script))
    env = clean_environment(ARENAD_TOKEN=TOKEN, **env)
    return subprocess.run([*ARENAD, "run", *words], env=env, capture_output=True, text=True, timeout=300)


TUNING = f"""
    import sys, threading
    import numpy as np
    from kernel_tuner import tune_kernel

    def tune():
        a = np.arange({N}, dtype=np.float32)
        for lang in sys.argv[1:]:
            source = {SOURCES!r}[lang] % {WORK!r}
            space = {{"block_size_x": [16], "mode": [0, 2]}}
            results, _ = tune_kernel("k", source, a.size, [0 * a, a], space, answer=[2 * a, None], quiet=True)
            print(lang, ["time" in result for result in results])

    threading.Thread(target=tune).start()
"""


def test_client_needs_no_gpu_package_and_no_compiler(everything, tmp_path):
    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['pyopencl', 'cupy', 'cuda', 'pycuda', 'pynvml', 'ziglang']))"
    )
    words = ["--address", everything.address, "scripts/job.py", *SOURCES]
    done = arenad_run(tmp_path, TUNING, *words, PYTHONPATH=blocked, PATH=blocked)
    assert (done.returncode, done.stdout) == (0, "".join(f"{lang} [True, False]\n" for lang in SOURCES)), done.stderr


def test_without_an_address_a_private_daemon_serves(tmp_path):
    done = arenad_run(tmp_path, TUNING, "scripts/job.py", "C", ARENAD_STATE_DIR=tmp_path / "state")
    assert (done.returncode, done.stdout) == (0, "C [True, False]\n"), done.stderr


@pytest.mark.parametrize(
    "script",
    [
        "import sys, __main__; print(__name__, __main__.__file__, sys.argv, sys.path[0]); sys.exit(7)",
        "import sys; sys.exit('gave up')",
        "def f():\n    raise KeyError(1)\nf()",
        "def (",
    ],
)
def test_script_behaves_as_under_python(everything, tmp_path, script):
    words = ["scripts/job.py", "--device", "--", "--help"]
    ours = arenad_run(tmp_path, script, *words, ARENAD_ADDRESS=everything.address)
    python = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert (ours.returncode, ours.stdout, ours.stderr) == (python.returncode, python.stdout, python.stderr)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["missing.py"], 2, "cannot read the script missing.py"),
        (["--timeout", "0", "scripts/job.py"], 2, "--timeout is 0"),
        (["--device", "tpu:0", "scripts/job.py"], 2, "cpu:0"),
        (["scripts/job.py"], 1, "HIP kernels do not run on a daemon"),
    ],
)
def test_mistake_gets_a_message_and_no_traceback(everything, tmp_path, words, status, said):
    script = "import kernel_tuner; kernel_tuner.run_kernel('k', 'void k() {}', 1, [], {}, lang='HIP')"
    done = arenad_run(tmp_path, script, *words, ARENAD_ADDRESS=everything.address)
    assert done.returncode == status and said in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("lang", SOURCES)
def test_headers_that_options_name_travel_too(remote, lang, tmp_path):
    (tmp_path / "my lib").mkdir()
    (tmp_path / "my lib/two.h").write_text("#define TWO 2")
    (tmp_path / "one.h").write_text("#define ONE 1")
    source = "#if __has_include(<two.h>)\n#include <two.h>\n#endif\n" + SOURCES[lang] % "out[i] = ONE * TWO * in[i];"
    assert errors(tune(lang, [0], source, compiler_options=['-isystem "my lib"', "-include", "one.h"])) == [""]


@pytest.mark.parametrize("lang", SOURCES)
def test_integers_pass_for_floats_of_their_width_as_in_kernel_tuner(remote, lang):
    arguments, space = [np.zeros_like(A), A.view(np.int32)], {"block_size_x": [16], "mode": [0]}
    with warnings.catch_warnings(action="ignore"):
        results, _ = tune_kernel("k", SOURCES[lang] % WORK, N, arguments, space, answer=[2 * A, None], lang=lang)
    assert errors(results) == [""]
