"""Read a user's text file in whichever encoding their editor chose."""

import codecs
import re
from pathlib import Path

from gemmexp.spec.errors import InputError

# The UTF-32 marks come first, since one of them begins with a UTF-16 mark.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, kind: str, most_mb: int, legacy_encoding: str | None = None) -> str:
    """Lines end in a line feed. A file that is neither marked nor UTF-8 is in `legacy_encoding`, or refused."""
    try:
        with path.open("rb") as file:
            data = file.read(most_mb * 2**20 + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {most_mb} MB for a {kind}")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save it as a {kind}")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        if encoding or not legacy_encoding:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
        text = data.decode(legacy_encoding, errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    # Text pasted from a web page is indented with no-break spaces, which parsers take for letters.
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
