"""The short form of `make soak`, and proof that its verdicts can fail."""

import pytest

from fixtures.needs import need_pocl
from soak.growth import judge
from soak.run import ROUND, WARM_UP, soak

pytestmark = pytest.mark.linux


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_nothing_grows_over_sessions_with_mixed_endings(tmp_path):
    need_pocl()
    summary = soak(tmp_path, sessions=WARM_UP + 11 * ROUND, clients=16, seed=1, seconds=600)
    assert not summary["missed"], "\n".join([*summary["missed"], *summary["failures"][:20], f"See {tmp_path}."])
    assert (tmp_path / "soak.png").stat().st_size


def missed(figure, values):
    steady = {"rss": 100_000_000, "threads": 14, "handles": 32, "mappings": 500}
    samples = [
        {"sessions": index * ROUND, "daemon": steady, "client": steady | {figure: steady[figure] + value}}
        for index, value in enumerate(values)
    ]
    return [(growth.process, growth.figure) for growth in judge(samples) if not growth.met]


@pytest.mark.parametrize("figure", ["threads", "handles", "mappings"])
def test_a_count_that_leaks_one_in_a_thousand_sessions_is_not_flat(figure):
    assert missed(figure, [index * ROUND // 1000 for index in range(12)]) == [("client", figure)]


def test_a_count_that_wanders_and_comes_back_is_flat():
    assert not missed("mappings", [0, 2, 1, 0, 3, 1, 0, 2, 4, 1, 2, 3])


def test_a_kilobyte_a_session_is_found_even_if_the_last_sample_dips():
    assert missed("rss", [*(index * ROUND * 1000 for index in range(11)), 0]) == [("client", "rss")]
