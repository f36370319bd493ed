import pytest

from gemmexp.spec.text_file import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "m", "é", "€ßµ,1,2\n", "# coding: cp1252\nnaïve", "a,1\n" * 2000 + "é"], ids=len)
def test_short_and_unlikely_texts_keep_their_letters(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file", "text file", most_mb=1) == text


def test_bytes_that_windows_lacks_are_read_as_a_macs(tmp_path):
    (tmp_path / "file").write_bytes("modèle\r".encode("mac_roman"))
    assert read_text(tmp_path / "file", "text file", most_mb=1) == "modèle\n"
