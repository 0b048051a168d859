"""Text files decode as editors and shells save them."""

import codecs

import pytest

from reshard._core.text import decode

MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@pytest.mark.parametrize("encoding", MARKS)
@pytest.mark.parametrize("text", ["", "5", "50", "500", "a -> b  # größer\r\n"])
def test_an_encoding_is_found_with_or_without_its_mark(encoding, text):
    assert decode(MARKS[encoding] + text.encode(encoding)) == text
    assert decode(text.encode(encoding)) == text


def test_stray_bytes_become_replacement_characters():
    assert decode("a -> b  # café\n".encode("latin-1")) == "a -> b  # caf\ufffd\n"
