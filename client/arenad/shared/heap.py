"""The one setting of the C library's heap."""

_KEPT_HEAP = 8 << 20


def keep_freed_chunks() -> None:
    """Has glibc reuse the memory of a few chunks, where it would give each back to the OS and fault the next in.

    It keeps twice the largest block that was ever freed (see M_MMAP_THRESHOLD in `man mallopt`).
    """
    bytes(_KEPT_HEAP // 2)
