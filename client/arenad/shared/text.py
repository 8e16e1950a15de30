"""Files of text, however an editor or a mail program has saved them."""

import codecs

# UTF-32 comes first, since its mark begins like that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_exactly(data: bytes, errors: str = "strict") -> str:
    """Drops only the marks of the file's start and end."""
    unmarked = "utf-16-be" if data[:1] == b"\0" else "utf-16-le" if data[1:2] == b"\0" else "utf-8-sig"
    text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), unmarked), errors)
    return text.lstrip("\ufeff").rstrip("\x1a")


def tidy(text: str) -> str:
    """Editors and web pages leave these behind, and nobody can see them."""
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())


def decode_text(data: bytes, errors: str = "strict") -> str:
    return tidy(decode_exactly(data, errors))


def tidy_pem(data: bytes) -> bytes:
    """As OpenSSL wants it: no mark, no indent and no blank line. Text around the blocks does no harm."""
    lines = filter(None, map(str.strip, decode_text(data, "replace").split("\n")))
    return "".join(f"{line}\n" for line in lines).encode("ascii", "replace")
