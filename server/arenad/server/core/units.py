"""Numbers as messages show them."""


def format_bytes(count: float) -> str:
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):  # noqa: B007
        count /= 1024
        if abs(count) < 1024:
            break
    return f"{count:.1f} {unit}"


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.4g} ms" if seconds < 1 else f"{seconds:.6g} s"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def quote(text: str) -> str:
    """A client's text, made safe and short enough for a message."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."
