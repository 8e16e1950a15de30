"""Files of text, however an editor or a mail program has saved them."""

import re


class NotText(ValueError):
    """Its message quotes nothing of the file, which may hold a secret."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{cause}. Save it as UTF-8.")
        self.line = line


def decode_document(data: bytes) -> str:
    """A config, a problem, a bundle or a token, in one of YAML's encodings: UTF-8, or UTF-16 with a byte order mark."""
    from yaml.reader import Reader, ReaderError  # A client that reads no file need not wait for this import.

    class Decoder(Reader):
        def check_printable(self, data: str) -> None:
            """Which characters may appear is for the file's own format to say."""

    try:
        text = Decoder(data).prefix(len(data) + 1).removesuffix("\0")  # It ends every text with one.
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        cause = "the file is neither UTF-8 nor UTF-16 with a byte order mark; it may be in Windows-1252 or Latin-1"
        raise NotText(line, cause) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NotText(line, "the file has NUL characters, as UTF-32 has, or UTF-16 with no byte order mark")
    return tidy(_unmarked(text))


def decode_source(data: bytes) -> str:
    """A kernel's source or header, which is UTF-8. Nothing inside it is changed."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NotText(line, "this is not UTF-8; it may be in UTF-16, Windows-1252 or Latin-1") from None
    if "\0" in text[:2]:
        raise NotText(1, "this starts with a NUL character, as UTF-16 does")
    return _unmarked(text)


def _unmarked(text: str) -> str:
    """Without the marks of the file's start and end."""
    return text.lstrip("\ufeff").rstrip("\x1a")


def tidy(text: str) -> str:
    """Editors and web pages leave these behind, and nobody can see them."""
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())


def tidy_pem(data: bytes) -> bytes:
    """As OpenSSL wants it: no indent and no blank line. PEM is printable ASCII, so no other byte can be part of it."""
    lines = (b" ".join(re.findall(rb"[!-~]+", line)) for line in data.replace(b"\0", b"").splitlines())
    return b"".join(line + b"\n" for line in lines if line)
