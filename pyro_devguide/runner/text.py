"""From a file's bytes to text, whichever program saved it."""

import codecs
import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from pyro_devguide.runner.messages import RunError, note

# Latin-1 stands for Windows-1252, whose codec would reject a file for five unassigned bytes.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "latin_1", "utf_16_le", "utf_16_be"]
_START = 1 << 16


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's first ``limit`` bytes."""
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}.") from error


def to_utf8(content: bytes, source: str, encoding: str | None = None) -> bytes:
    """Text as UTF-8, with no byte-order mark and no old Mac line ends. Such text is not copied."""
    detected = None if encoding else _detect(content)
    if detected == "latin_1":
        note(
            f"{source} is not UTF-8, so it is read as Windows-1252. If names come out wrong, save "
            "it as UTF-8 or, for a data file, set data.encoding."
        )
        content = content.decode("cp1252", errors="backslashreplace").encode()
    elif detected != "utf_8" or content.startswith(codecs.BOM_UTF8):
        try:
            content = content.decode(encoding or str(detected)).lstrip("\ufeff").encode()
        except UnicodeError as error:
            raise RunError(
                f"{source} is not valid {encoding or detected}. Save it as UTF-8."
            ) from error
    if re.search(rb"\r[^\n]", content[:_START]):
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (position := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, position) + 1
        raise RunError(f"{source}, line {line}: a NUL byte. The file is damaged or is not text.")
    return content


def _detect(content: bytes) -> str:
    def rank(encoding: str) -> tuple[bool, bool, int]:
        # The library ranks readings as prose, and would take some small UTF-8 tables for UTF-16.
        text = start.decode(encoding, errors="ignore")
        return not re.search("[\r\n,:]", text), "\0" in text, _ENCODINGS.index(encoding)

    start = content[:_START]
    sample = start if content.isascii() else content
    readings = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    return min((name for each in readings for name in each.could_be_from_charset), key=rank)
