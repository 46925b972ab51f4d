"""Decodes bytes as text."""

import contextlib
import json
import logging
import re
from collections.abc import Iterable
from itertools import chain, islice

import chardet

from ufc_jax.errors import UserError

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 2**20
MAX_SAMPLE_BYTES = 2**20  # of the text that an encoding is detected from
DETECTION_MARKER = "Text that is not Unicode is read as"


class UnknownEncodingError(UserError):
    """A file cannot be decoded. `sample` has its non-ASCII lines, for `detect_encoding`."""

    def __init__(self, name: str, sample: bytes) -> None:
        super().__init__(f"{name} is not text in a known encoding. Save it as UTF-8.")
        self.sample = sample


def detect_encoding(samples: Iterable[bytes]) -> tuple[str, list[str]]:
    """Returns one encoding for all `samples`, or "" if they are empty, and notes for the user."""
    if not (sample := bytes(islice(chain.from_iterable(samples), MAX_SAMPLE_BYTES))):
        return "", []
    result = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)
    encoding = result["encoding"] or "utf-8"
    line = sample.partition(b"\n")[0].decode(encoding, "replace")[:200]
    note = f"{DETECTION_MARKER} {encoding}, giving {line!r}. If that is wrong, set data.encoding."
    return encoding, [note]


def decode_unicode(content: bytes, name: str, legacy_encoding: str = "") -> str:
    """Decodes UTF-8, UTF-16, UTF-32 or else `legacy_encoding`, and normalizes line breaks."""
    for encoding in filter(None, (json.detect_encoding(content), legacy_encoding)):
        with contextlib.suppress(UnicodeError):
            text = content.decode(encoding)
            return re.sub(r"\r\n?", "\n", text) if "\r" in text else text
    lines = (line + b"\n" for line in content.splitlines() if not line.isascii())
    raise UnknownEncodingError(name, b"".join(lines)[:MAX_SAMPLE_BYTES])


def decode_text(content: bytes, name: str) -> str:
    """Decodes a standalone file. A legacy encoding is detected from this file alone."""
    try:
        return decode_unicode(content, name)
    except UnknownEncodingError as error:
        encoding, _ = detect_encoding([error.sample])
    text = decode_unicode(content, name, encoding)
    log.warning(
        "%s is not Unicode, and is read as %s. To be sure, save it as UTF-8.", name, encoding
    )
    return text


def split_lines(text: str, name: str) -> list[str]:
    if max(map(len, lines := text.split("\n"))) > MAX_LINE_BYTES:
        raise UserError(f"{name} has a line of more than {MAX_LINE_BYTES:,} bytes.")
    return lines
