"""From a file's bytes to text, whichever program saved it."""

import codecs
import re
from pathlib import Path

from pyro_devguide.runner.messages import RunError, note

_CHUNK_BYTES = 1 << 16
# UTF-32's marks come first, because one of them starts with one of UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """A file's content, or its first ``limit`` bytes."""
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}.") from error


def is_plain_text(path: Path) -> bool:
    """Whether a file is UTF-8 that can be parsed where it lies, with no need of ``to_utf8``."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        with path.open("rb") as file:
            chunk = file.read(_CHUNK_BYTES)
            if not chunk or re.search(rb"\r[^\n]", chunk):  # Old Mac line ends.
                return False
            while chunk and "\0" not in decoder.decode(chunk):
                chunk = file.read(_CHUNK_BYTES)
        decoder.decode(b"", final=True)
    except (OSError, UnicodeError):
        return False
    return not chunk


def to_utf8(content: bytes, source: str, encoding: str | None = None) -> bytes:
    """Recode text as UTF-8 with Unix line ends and no byte-order mark."""
    content = _decode(content, source, encoding).lstrip("\ufeff").encode()
    content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (position := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, position) + 1
        raise RunError(f"{source}, line {line}: a NUL byte. The file is damaged or is not text.")
    return content


def _decode(content: bytes, source: str, encoding: str | None) -> str:
    encoding = encoding or _evident_encoding(content)
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeError as error:
        if encoding:
            raise RunError(f"{source} is not valid {encoding}. Save it as UTF-8.") from error
    note(
        f"{source} is not UTF-8, so it is read as Windows-1252. If names come out wrong, save it "
        "as UTF-8 or, for a data file, set data.encoding."
    )
    return content.decode("cp1252", errors="backslashreplace")


def _evident_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    start = content[:400]
    for offset, encoding in enumerate(["utf-16-be", "utf-16-le"]):
        if start[offset::2].count(0) > max(1, len(start) // 4):
            return encoding
    return None
