"""Headers, the compile cache and the types of arrays, with NVRTC."""

import numpy as np
import pytest

from arenad.client import InvalidArgument
from fixtures.includes import FORMS, run_form, value_of, write_files
from fixtures.kernels import launch, source_for


@pytest.mark.parametrize("form", FORMS)
def test_header_is_found(gpu, tmp_path, form):
    assert run_form(gpu.client, "cuda:0", tmp_path, form) == 3


def test_clients_header_may_have_the_name_of_the_source_or_of_a_standard_header(session):
    body = '#include "kernel.cu"\n#include "limits.h"\n#include <limits.h>\nK(k)(int *out) { *out = INT_MAX - A - B; }'
    headers = {"kernel.cu": "#define A 1", "limits.h": "#define B 2"}
    assert value_of(session, source_for("cuda:0", body), headers=headers) == 2**31 - 4


def test_changed_header_on_the_daemon_is_not_served_from_the_cache(session, tmp_path):
    source = source_for("cuda:0", "#include <v.h>\nK(k)(int *out) { *out = V; }")
    for value in (1, 2):
        write_files(tmp_path, {"my lib/v.h": f"#define V {value}"})
        assert value_of(session, source, options=["-I", str(tmp_path / "my lib")]) == value


def test_integers_are_refused_for_floats(session):
    source = source_for("cuda:0", "K(k)(float *p) {}")
    with pytest.raises(InvalidArgument, match="holds int32"):
        launch(session, session.compile(source), "k", session.alloc(1, np.int32))
    launch(session, session.compile(source, defines={"ARENAD_ANY_NUMBERS": 1}), "k", session.alloc(1, np.int32))
