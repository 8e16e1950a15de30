"""The faulty and the odd kernels of every back end, on the stand-in. Some fault, so they never go to a real GPU."""

import pytest

from fixtures.suspects import FAMILIES, assert_judged_rightly


@pytest.mark.slow
def test_no_faulty_kernel_is_ok_and_no_right_one_is_refused(start_gpu):
    daemon = start_gpu()
    for family in FAMILIES.values():
        assert_judged_rightly(family, family.sweep(daemon.client, "cuda:0"))
    daemon.assert_holds_nothing()
