"""From a file's bytes to text, whichever program saved it."""

import json
import re
from pathlib import Path

from pyro_devguide.runner.messages import RunError, note

_START = 1 << 16
_REMEDY = "Save it as UTF-8 or, for a data file, set data.encoding."


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's first ``limit`` bytes."""
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}.") from error


def to_utf8(content: bytes, source: str, encoding: str | None = None) -> bytes:
    """Text as UTF-8, with no byte-order mark and no old Mac line ends. Such text is not copied."""
    chosen = encoding or json.detect_encoding(content)  # By a byte-order mark, or by NUL bytes.
    try:
        text = "" if chosen == "utf-8" and content.isascii() else content.decode(chosen)
    except UnicodeError as error:
        if encoding or chosen != "utf-8":
            raise RunError(f"{source} is not valid {chosen}. {_REMEDY}") from error
        note(f"{source} is not UTF-8, so it is read as Windows-1252, which may be wrong. {_REMEDY}")
        chosen, text = "cp1252", content.decode("cp1252", errors="backslashreplace")
    if chosen != "utf-8" or text.startswith("\ufeff"):
        content = text.lstrip("\ufeff").encode()
    if re.search(rb"\r[^\n]", content[:_START]):
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (position := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, position) + 1
        raise RunError(
            f"{source}, line {line}: a NUL byte. If the file is text and whole: {_REMEDY}"
        )
    return content
