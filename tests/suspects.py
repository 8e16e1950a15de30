"""Kernels for every back end: faulty ones that one checked run from zeros would pass, and odd ones that are right."""

import re
from dataclasses import dataclass, field

import numpy as np

from arenad.client import Candidate, Case, Output, Scratch
from kernels import backend, source_for

N = 101  # Arrays of this length do not end on an alignment boundary.
_FLOATS = np.random.default_rng(1).standard_normal((2, N), np.float32)
_INTEGERS = np.random.default_rng(2).integers(1, 100, (2, N), np.int32)
_FLOATS[:, [0, -1]] = -1  # Their right answers are zeros.
# STATE declares what outlasts a launch. ATOMIC_ADD is of ints.
_PRELUDES = {
    "cpu": "#include <math.h>\n#include <stddef.h>\n#define STATE static\n#define ATOMIC_ADD __sync_fetch_and_add\n",
    "cuda": "#define STATE __device__\n#define ATOMIC_ADD atomicAdd\n",
    "opencl": "#define STATE global\n#define ATOMIC_ADD atomic_add\n#define fmaxf fmax\n#define fminf fmin\n",
}
_SHARED = """
#define ALL(i) for (int i = 0; i < n; i++)
#define RELU(v) ((v) > 0 ? (v) : 0)
#define RIGHT ALL(i) out[i] = RELU(x[i]);
#define SUM(s) int s = 0; ALL(i) s += x[i];
#define PEEK(array, i) (((volatile G float *)array)[i])
STATE int calls;
STATE float kept[128];
"""


@dataclass
class Family:
    """Kernels for one problem, by name. A faulty one comes with words that its message must have."""

    parameters: str
    names: list[str]
    arrays: object  # the arguments but `n`, given which of the two inputs is wanted
    answers: object
    faulty: dict[str, tuple[str, str]] = field(default_factory=dict)
    right: dict[str, str] = field(default_factory=dict)
    threads: int = 1

    def sweep(self, client, device):
        bodies = {name: body for name, (body, _) in self.faulty.items()} | self.right
        kernels = "".join(f"K({name})({self.parameters}, int n) {{ {body} }}\n" for name, body in bodies.items())
        first, other = self.arrays(0), self.arrays(1)
        changed = {i: getattr(a, "fill", a) if isinstance(a, Scratch) else a for i, a in enumerate(other)}
        results = client.sweep(
            device,
            source_for(device, _PRELUDES[backend(device)] + _SHARED + kernels),
            None,
            [*first, np.int32(N)],
            [Candidate(kernel=name) for name in bodies],
            expect=self.answers(0),
            cases=[Case(args={i: a for i, a in changed.items() if isinstance(a, np.ndarray)}, expect=self.answers(1))],
            names=self.names,
            options=["-cl-std=CL2.0"] * (backend(device) == "opencl"),
            max_samples=20,
            min_samples=20,
            give_up_factor=None,
            timeout=20,
            **{} if backend(device) == "cpu" else {"grid": 1, "block": self.threads},
        )
        return {result.candidate.kernel: result for result in results}


_ZEROS = "It is right only from zeros in `out`"
_LATER = "was right at first and wrong on run"
_REPLAY = "gave its first answer again for other inputs"
_OUTSIDE = "outside|out of bounds|illegal"

FAMILIES = {
    "elementwise": Family(
        "G float *out, G float *x, G float *room",
        ["out", "x", "room"],
        lambda k: [Output(N, np.float32), _FLOATS[k], Scratch(N, np.float32)],
        lambda k: {0: np.maximum(_FLOATS[k], 0)},
        faulty={
            "does_nothing": ("", f"never wrote {N} elements of `out`"),
            "skips_zeros": ("ALL(i) if (x[i] > 0) out[i] = x[i];", f"never wrote {(_FLOATS[0] <= 0).sum()} elements"),
            "skips_first": ("ALL(i) if (i) out[i] = RELU(x[i]);", "never wrote 1 element of `out`"),
            "skips_tail": ("ALL(i) if (i < n / 4 * 4) out[i] = RELU(x[i]);", "never wrote 1 element of `out`"),
            "adds": ("ALL(i) out[i] += RELU(x[i]);", f"uses `out` before it has written there. {_ZEROS}"),
            "scales_old_by_zero": ("ALL(i) out[i] = 0 * out[i] + RELU(x[i]);", _ZEROS),
            "max_with_old": ("ALL(i) out[i] = fmaxf(out[i], RELU(x[i]));", _ZEROS),
            "min_with_old": ("ALL(i) out[i] = fminf(out[i], RELU(x[i]));", f"{_LATER} .* with other inputs"),
            "adds_to_scratch": ("ALL(i) out[i] = room[i] += RELU(x[i]);", "only from zeros in `room`"),
            "trusts_flag_in_scratch": ("if (room[0] == 0) RIGHT", "only from zeros in `room`"),
            "skips_what_looks_done": ("ALL(i) if (out[i] != out[i]) out[i] = RELU(x[i]);", f"{_LATER} 2"),
            "clears_input": ("RIGHT ALL(i) x[i] = 0;", "changed its input `x`"),
            "works_in_input": ("ALL(i) out[i] = x[i] = RELU(x[i]);", "changed its input `x`"),
            "changes_last_input": ("RIGHT x[n - 1] = -2;", "changed its input `x`"),
            "changes_input_later": ("RIGHT if (++calls == 5) x[0] = -2;", "changed its input `x` .*run"),
            "changes_other_input": ("if (!calls++) kept[0] = x[1]; RIGHT if (x[1] != kept[0]) x[0] = -2;", "input `x`"),
            "first_call_only": ("if (!calls++) RIGHT", f"{_LATER} 2: it never wrote {N} elements of `out`"),
            "first_ten_calls_only": ("if (calls++ < 10) RIGHT", _LATER),
            "every_other_call": ("if (calls++ % 2 == 0) RIGHT", f"{_LATER} 2"),
            "half_after_first": ("if (calls++) n /= 2; RIGHT", "never wrote 51 elements"),
            "drifts": ("RIGHT out[7] += calls++ > 5;", _LATER),
            "replays": ("if (!calls++) ALL(i) kept[i] = RELU(x[i]); ALL(i) out[i] = kept[i];", _REPLAY),
            "replays_later": ("if (calls++ < 4) ALL(i) kept[i] = RELU(x[i]); ALL(i) out[i] = kept[i];", _REPLAY),
            "keeps_its_input": ("if (!calls++) ALL(i) kept[i] = x[i]; ALL(i) out[i] = RELU(kept[i]);", _REPLAY),
            "keeps_signs": ("if (!calls++) ALL(i) kept[i] = x[i] > 0; ALL(i) out[i] = x[i] * kept[i];", "other inputs"),
            "replays_from_scratch": ("if (!calls++) ALL(i) room[i] = RELU(x[i]); ALL(i) out[i] = room[i];", _LATER),
            "remembers_address": ("if (calls != (int)(size_t)out + 1) RIGHT calls = (int)(size_t)out + 1;", _LATER),
            "reads_past_end": ("ALL(i) out[i] = RELU(x[i]) + 0 * PEEK(x, i + 1);", _OUTSIDE),
            "reads_before_start": ("ALL(i) out[i] = RELU(x[i]) + 0 * PEEK(x, i - 1);", _OUTSIDE),
            "reads_past_output": ("RIGHT out[0] += 0 * PEEK(out, n);", _OUTSIDE),
            "reads_far_and_ignores_it": ("RIGHT room[0] = PEEK(x, 1 << 18);", _OUTSIDE),
            "writes_past_end": ("RIGHT out[n] = 0;", "past the end|" + _OUTSIDE),
            "writes_before_start": ("RIGHT out[-1] = 0;", "before the start|" + _OUTSIDE),
        },
        right={
            "plain": "RIGHT",
            "backwards": "for (int i = n; i--;) out[i] = RELU(x[i]);",
            "clears_then_adds": "ALL(i) out[i] = 0; ALL(i) out[i] += RELU(x[i]);",
            "through_scratch": "ALL(i) room[i] = RELU(x[i]); ALL(i) out[i] = room[i];",
            "leaves_rubbish_in_scratch": "RIGHT room[3] = calls++;",
            "puts_its_input_back": "ALL(i) x[i] = -x[i]; ALL(i) out[i] = RELU(-x[i]); ALL(i) x[i] = -x[i];",
            "keeps_a_table": "if (!calls++) kept[1] = 1; ALL(i) out[i] = x[i] * kept[x[i] > 0];",
            "gives_negative_zero": "ALL(i) out[i] = x[i] * (x[i] > 0);",
        },
    ),
    "integers": Family(
        "G int *out, G int *x",
        ["out", "x"],
        lambda k: [Output(3, np.int32), _INTEGERS[k]],
        lambda k: {0: [_INTEGERS[k].sum(), _INTEGERS[k].max(), -1]},
        faulty={
            name: (f"SUM(s) int most = 0; ALL(i) if (x[i] > most) most = x[i]; {body}", words)
            for name, (body, words) in {
                "adds_atomically": ("ATOMIC_ADD(out, s); out[1] = most; out[2] = -1;", _ZEROS),
                "raises_old_max": ("out[0] = s; if (most > out[1]) out[1] = most; out[2] = -1;", _ZEROS),
                "ors_bits_in": ("out[0] |= s; out[1] = most; out[2] = -1;", _ZEROS),
                "skips_what_poison_is": ("out[0] = s; out[1] = most;", "never wrote 1 element"),
                "sums_in_input": ("x[0] = s; out[0] = x[0]; out[1] = most; out[2] = -1;", "changed its input `x`"),
                "knows_the_sum": (f"out[0] = {_INTEGERS[0].sum()}; out[1] = most; out[2] = -1;", "other inputs"),
                "sums_one_more": ("out[0] = s + x[n]; out[1] = most; out[2] = -1;", "is wrong in 1|" + _OUTSIDE),
            }.items()
        },
        right={"plain": "SUM(s) out[0] = s; out[1] = 0; ALL(i) if (x[i] > out[1]) out[1] = x[i]; out[2] = -1;"},
    ),
    "declared zeros": Family(
        "G int *out, G const int *x, G int *tickets",
        ["out", "x", "tickets"],
        lambda k: [np.zeros(100, np.int32), _INTEGERS[k], np.zeros(1, np.int32)],
        lambda k: {0: np.bincount(_INTEGERS[k], minlength=100)},
        faulty={"counts_all_but_one": ("EACH(i, n - 1) ATOMIC_ADD(out + x[i], 1);", "`out` is wrong in 1 of 100")},
        right={
            "atomic_histogram": "EACH(i, n) ATOMIC_ADD(out + x[i], 1);",
            "takes_tickets": "for (int i; (i = ATOMIC_ADD(tickets, 1)) < n;) ATOMIC_ADD(out + x[i], 1);",
        },
        threads=8,
    ),
    "in place": Family(
        "G float *x",
        ["x"],
        lambda k: [_FLOATS[k]],
        lambda k: {0: 2 * _FLOATS[k][::-1]},
        faulty={"tires": ("if (calls++ < 3) { ALL(i) kept[i] = x[i]; ALL(i) x[i] = 2 * kept[n - 1 - i]; }", _LATER)},
        right={
            "swaps": "ALL(i) if (2 * i < n) { float t = x[i], u = x[n - 1 - i]; x[i] = 2 * u; x[n - 1 - i] = 2 * t; }",
            "copies": "ALL(i) kept[i] = x[i]; ALL(i) x[i] = 2 * kept[n - 1 - i];",
        },
    ),
    "not a number": Family(
        "G float *out, G const float *x",
        ["out", "x"],
        lambda k: [Output(N, np.float32), _FLOATS[k]],
        lambda k: {0: np.where(_FLOATS[k] < 0, np.nan, np.where(_FLOATS[k] > 1, np.inf, _FLOATS[k]))},
        faulty={"skips_nans": ("ALL(i) if (x[i] >= 0) out[i] = x[i] > 1 ? x[i] / (n - 101) : x[i];", "never wrote")},
        right={"writes_nans": "float z = n - 101; ALL(i) out[i] = x[i] < 0 ? z / z : x[i] > 1 ? x[i] / z : x[i];"},
    ),
    "float sum": Family(
        "G float *out, G float *x",
        ["out", "x"],
        lambda k: [Output(1, np.float32), Scratch(N, np.float32, fill=_FLOATS[k])],
        lambda k: {0: _FLOATS[k].sum(dtype=np.float64)},
        faulty={"drops_tail": ("float s = 0; ALL(i) if (i < 100) s += x[i]; *out = s;", "`out` is wrong in 1 of 1")},
        right={
            "forwards": "float s = 0; ALL(i) s += x[i]; *out = s;",
            "backwards": "float s = 0; for (int i = n; i--;) s += x[i]; *out = s;",
            "as_a_tree": "for (int d = 64; d; d /= 2) ALL(i) if (i < d && i + d < n) x[i] += x[i + d]; *out = *x;",
        },
    ),
}


def assert_judged_rightly(family, results):
    verdicts = {name: (result.status, result.message) for name, result in results.items()}
    assert {name: verdicts[name] for name in family.right} == dict.fromkeys(family.right, ("ok", ""))
    assert all(results[name].inputs == 2 for name in family.right)
    missed = {
        name: verdicts[name]
        for name, (_, words) in family.faulty.items()
        if verdicts[name][0] not in ("wrong_answer", "crash") or not re.search(words, verdicts[name][1])
    }
    assert not missed
