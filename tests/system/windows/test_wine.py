"""Wine itself, which the other tests rely on."""

import pytest

pytestmark = pytest.mark.wine


def test_programs_start_wherever_linux_puts_their_heap(wine):
    """Linux puts the heap at random, and Windows has a page at 0x7ffe0000. Only Wine's preloader keeps them apart.

    Without it one start in thousands fails, and gcc says "CreateProcess: No such file or directory". A heap of this
    size makes that about one in ten.
    """
    large_heap = {"MALLOC_TOP_PAD_": 64 << 20}
    failed = sum(wine.run("cmd", "/c", "exit", env=large_heap, check=False).returncode != 0 for _ in range(100))
    assert not failed, "Wine lacks its preloader: run `sh deploy/system-packages.sh windows`."
