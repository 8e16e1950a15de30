"""`ok` means right: a sweep checks what a kernel starts from, what it leaves, and what it does when it is timed."""

import ml_dtypes
import numpy as np
import pytest

from arenad.client import Candidate, Case, InvalidArgument, Output, QuotaExceeded, Scratch
from fixtures.harness import MiB
from fixtures.suspects import FAMILIES, assert_judged_rightly

X = np.arange(1, 5, dtype=np.int32)
TWICE = "void k(int *out, int *x, int factor) { for (int i = 0; i < 4; i++) { out[i] = factor * x[i]; AFTER; } }"


def sweep(daemon, *candidates, **changes):
    problem = {"args": [Output(4, np.int32), X, np.int32(2)], "expect": {0: 2 * X}, "defines": {"AFTER": ""}}
    options = {**problem, "source": TWICE, "max_samples": 3, **changes}
    return list(daemon.client.sweep("cpu:0", kernel="k", candidates=candidates or [Candidate()], **options))


def test_suite_is_as_large_as_the_docs_say():
    families = FAMILIES.values()
    assert (sum(len(family.faulty) for family in families), sum(len(family.right) for family in families)) == (44, 17)


@pytest.mark.parametrize(
    "device", ["cpu:0", pytest.param("opencl:0", marks=[pytest.mark.linux, pytest.mark.slow])], indirect=True
)
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_no_faulty_kernel_is_ok_and_no_right_one_is_refused(daemon, device, family):
    assert_judged_rightly(family, family.sweep(daemon.client, device))


def test_run_that_is_much_faster_than_the_others_is_checked(daemon):
    source = "float k(int *out) { static int runs; if (++runs == 11) return 0.1; *out = 7; return 1; }"
    options = {"args": [Output(1, np.int32)], "expect": {0: 7}, "min_samples": 20, "max_samples": 20}
    (result,) = sweep(daemon, source=source, returns_time=np.float32, **options)
    assert result.message.startswith("the kernel was right at first and wrong on run 11: it never wrote 1 element of")


@pytest.mark.parametrize("options", [{"timed": False}, {"restore": False}])
def test_kernel_is_checked_again_however_it_is_timed(daemon, options):
    (result,) = sweep(daemon, defines={"AFTER": "static int n; out[i] += n++ > 3"}, **options)
    assert result.status == "wrong_answer" and "right at first" in result.message


def test_result_says_on_how_many_inputs_it_was_checked(daemon):
    cases = [Case(args={1: X + 1}, expect={0: 2 * X + 2}), Case(args={2: np.int32(3)}, expect={0: 3 * X})]
    own, constant = Candidate(args={1: X}), Candidate(defines={"AFTER": "out[i] = 2 * x[i]"})
    found = [(result.status, result.inputs) for result in sweep(daemon, Candidate(), own, constant, cases=cases)]
    assert found == [("ok", 3), ("ok", 2), ("wrong_answer", 0)]
    assert sweep(daemon, cases=[Case(args={1: X}, expect={0: 2 * X})])[0].inputs == 1
    assert [sweep(daemon, expect=expect)[0].inputs for expect in ({0: 2 * X}, None)] == [1, 0]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "wrong_answer"),
        ({"check_inputs": False}, "ok"),
        ({"download": [1]}, "ok"),
        ({"expect": None}, "ok"),
        ({"args": [Output(4, np.int32), Scratch(4, np.int32, fill=X), np.int32(2)]}, "ok"),
    ],
)
def test_input_may_be_changed_only_where_the_sweep_allows_it(daemon, options, status):
    assert sweep(daemon, defines={"AFTER": "x[i] = 0"}, **options)[0].status == status


def test_candidate_may_bring_its_own_scratch_and_inputs(daemon):
    source = "void k(int *out, int *room) { room[LAST] = 5; *out = room[LAST]; }"
    candidates = [
        Candidate(defines={"LAST": 9999}, args={1: Scratch(10000, np.int32)}),
        Candidate(defines={"LAST": 0}, args={1: X}),
    ]
    results = sweep(daemon, *candidates, source=source, args=[Output(1, np.int32), Scratch(1, np.int32)], expect={0: 5})
    assert [result.status for result in results] == ["ok", "wrong_answer"]
    assert "changed its input argument 1" in results[1].message


def test_result_names_the_arguments_that_would_have_to_be_zeros(daemon):
    source = "void k(int *a, int *b, int *c) { *a = 1; *b += 1; *c += 1; }"
    (result,) = sweep(daemon, source=source, args=[Output(1, np.int32)] * 3, expect={0: 1, 1: 1, 2: 1})
    assert result.needs_zeros == (1, 2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.float64])
def test_unwritten_floats_do_not_pass_for_nan(daemon, dtype):
    (result,) = sweep(daemon, source="void k(void *out) {}", args=[Output(3, dtype)], expect={0: np.nan})
    assert "never wrote 3 elements" in result.message


def test_case_whose_answer_cancels_has_the_tolerance_of_the_first(daemon):
    source, args = "void k(float *out, float x) { *out = x + 0.01f; }", [Output(1, np.float32), np.float32(1000)]
    cases = [Case(args={1: np.float32(1)}, expect={0: 1})]
    assert sweep(daemon, source=source, args=args, expect={0: 1000}, cases=cases)[0].status == "ok"


def test_changed_input_is_named_before_the_wrong_output_that_it_causes(daemon):
    assert "changed its input" in sweep(daemon, defines={"AFTER": "static int n; x[i] += ++n == 9"})[0].message


def test_kernel_that_adds_large_numbers_to_poison_is_not_said_to_write_nothing(daemon):
    source = "void k(float *out) { *out += 1e6f; }"
    (result,) = sweep(daemon, source=source, args=[Output(1, np.float32)], expect={0: 1e6})
    assert result.message.startswith("the kernel uses argument 0 before it has written there")


def test_unwritten_booleans_do_not_pass_for_true(daemon):
    (result,) = sweep(daemon, source="void k(char *out) {}", args=[Output(3, np.bool_)], expect={0: True})
    assert "never wrote 3 elements" in result.message


def test_output_comes_back_in_its_shape(daemon):
    (result,) = sweep(daemon, args=[Output((2, 2), np.int32), X, np.int32(2)], expect=None, download=[0])
    assert result.downloads[0].tolist() == [[2, 4], [6, 8]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cases": [Case(args={1: X[:3]}, expect={0: X})]}, r"shape \(3,\) as argument 1"),
        ({"cases": [Case(args={1: X.astype(np.int64)}, expect={0: X})]}, "int64"),
        ({"cases": [Case(args={0: X}, expect={0: X})]}, "an undefined array"),
        ({"cases": [Case(args={2: X}, expect={0: X})]}, "has a scalar"),
        ({"cases": [Case(args={3: X}, expect={0: X})]}, "replaces argument 3"),
        ({"cases": [Case(args={}, expect={0: X})]}, "no `args`"),
        ({"cases": [Case(args={1: X}, expect={})]}, "answers for the arguments"),
        ({"cases": [Case(args={1: X}, expect={0: X})], "expect": None}, "answers for the arguments"),
        ({"cases": [{1: X}]}, "a case is a dict"),
        ({"cases": Case(args={1: X}, expect={0: X})}, "Pass a list"),
        ({"args": [Output(4, np.int32), Output(4, np.int32), np.int32(2)]}, "argument 1 is an Output with no answer"),
        ({"args": [Output(2.5, np.int32), X, np.int32(2)]}, "shape of argument 0"),
        ({"args": [Output(4, np.int32), Scratch(3, np.int32, fill=X), np.int32(2)]}, "fill of argument 1"),
    ],
)
def test_mistake_in_outputs_or_cases_is_raised(daemon, changes, words):
    with pytest.raises(InvalidArgument, match=words):
        sweep(daemon, **changes)


def test_scratch_that_could_never_fit_is_refused_at_once(start_daemon):
    daemon = start_daemon({"limits": {"session_memory": "8MiB"}})
    with pytest.raises(QuotaExceeded, match="its own copy"):
        daemon.client.sweep("cpu:0", "", "k", [Scratch(9 * MiB, np.uint8)])
