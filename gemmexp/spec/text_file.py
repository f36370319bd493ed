"""Read a user's text file in whichever encoding their editor chose."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

from gemmexp.spec.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "mac_roman"]


def read_text(path: Path, kind: str, most_mb: int) -> str:
    """Lines end in a line feed."""
    try:
        with path.open("rb") as file:
            data = file.read(most_mb * 2**20 + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {most_mb} MB for a {kind}")
    # Tables and configs are not prose, whose statistics would misjudge them: with no sample, the first that fits wins.
    text = str(from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best())
    if "\0" in text or text.startswith("PK\3\4"):
        raise InputError(f"{path} is a workbook, an archive or other binary data; save it as a {kind} in UTF-8")
    # Text pasted from a web page is indented with no-break spaces, which parsers take for letters.
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
