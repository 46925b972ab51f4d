"""Caption files: pairs each with its image, and parses its content."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from ufc_jax.data.decoding import MAX_LINE_BYTES, decode_unicode
from ufc_jax.data.file_tree import get_directory, get_suffix, strip_suffix
from ufc_jax.data.image_finder import ImageFinder
from ufc_jax.data.layouts.columns import CAPTION_COLUMNS, normalize_column_name, to_captions
from ufc_jax.data.listing import ExampleListing, ReaderOptions, normalize_captions
from ufc_jax.data.splits import has_split_keyword
from ufc_jax.errors import UserError

TEXT_SUFFIXES = (".txt", ".caption", ".cap", ".tags")
YOLO_BOXES = re.compile(r"(\d+( +[\d.e-]+){4,}\s*)+")
MARKUP = re.compile(r"^[ \t]*(?:[-*+–]\s|[•◦▪●]|\d{1,2}[.)]\s|#{1,6}\s|\*\*)|\A.*[:：]\s*$", re.M)
SENTENCE_BREAK = re.compile(r"[.!?] +[A-Z]|[。！？]\w")
# A capitalized sentence that an editor has wrapped over long lines.
WRAPPED_SENTENCE = re.compile(r"[A-Z](?:.{49,}[^.!?\s] *\n(?=[a-z]))+.*[.!?]")


def _find_images_in_other_tree(name: str, finder: ImageFinder) -> list[str]:
    """Matches a caption file by the tail of its path, but never to an image of another class."""
    images, unmatched = finder.find_by_tail(strip_suffix(name))
    is_split_list = not get_directory(name) and has_split_keyword(name)
    is_other_class = not finder.directory_names.isdisjoint(unmatched[:1])
    return [] if is_split_list or is_other_class else images


class CaptionFiles:
    """Pairs the files `names` with images: first by path, then in a separate directory tree."""

    def __init__(self, names: list[str], finder: ImageFinder, options: ReaderOptions) -> None:
        self.by_suffix: dict[str, dict[str, str]] = {}  # suffix -> image -> caption file
        self.ambiguities: dict[str, str] = {}  # image -> description
        self.duplicates: list[str] = []  # descriptions of additional files for the same image
        self.unpaired: list[str] = []
        suffixes = {*TEXT_SUFFIXES, ".json", f".{options.caption_column.lower().lstrip('.')}"}
        sidecar_directories, remaining = set(), []
        for name in names:
            is_candidate = get_suffix(name) in suffixes
            if is_candidate and self._pair_file(name, finder.find_by_path(strip_suffix(name))):
                sidecar_directories.add(get_directory(name))
            else:
                remaining.append(name)
        sidecar_directories &= finder.directories
        for name in remaining:
            is_candidate = (
                get_suffix(name) in suffixes and get_directory(name) not in sidecar_directories
            )
            if not (
                is_candidate and self._pair_file(name, _find_images_in_other_tree(name, finder))
            ):
                self.unpaired.append(name)

    def _pair_file(self, name: str, images: list[str]) -> bool:
        if len(images) > 1:
            self.ambiguities |= dict.fromkeys(images, f"{name} could belong to any of {images[:5]}")
        elif images:
            first = self.by_suffix.setdefault(get_suffix(name), {}).setdefault(images[0], name)
            self.duplicates += [f"{name} beside {first}"] if first != name else []
        return bool(images)


def _decode_caption_file(content: bytes, name: str, options: ReaderOptions) -> str:
    if len(content) > MAX_LINE_BYTES:
        raise UserError(f"{name} exceeds {MAX_LINE_BYTES:,} bytes, the limit for a caption file.")
    return decode_unicode(content, name, options.encoding)


def _parse_json(content: bytes, name: str, options: ReaderOptions) -> Any:
    text = _decode_caption_file(content, name, options)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not JSON: {error}") from error


def parse_json_columns(content: bytes, name: str, options: ReaderOptions) -> dict[str, Any]:
    return record if isinstance(record := _parse_json(content, name, options), dict) else {}


def parse_json_captions(content: bytes, name: str, options: ReaderOptions) -> list[str] | None:
    """Returns None if the JSON has no caption key."""
    if not isinstance(record := _parse_json(content, name, options), dict):
        return None if options.caption_column else to_captions(record, name)
    has_key_option = options.caption_column not in ("", "json")
    keys = [normalize_column_name(options.caption_column)] if has_key_option else CAPTION_COLUMNS[0]
    values = [value for key, value in record.items() if normalize_column_name(key) in keys]
    return to_captions(values, name) if values else None


def _is_single_caption(text: str) -> bool:
    """Whether the line breaks come from paragraphs, a list or line wrapping."""
    has_paragraphs = re.search(r"\n\s*\n", text) and SENTENCE_BREAK.search(text)
    return bool(has_paragraphs or MARKUP.search(text) or WRAPPED_SENTENCE.fullmatch(text))


def parse_text_captions(
    content: bytes, name: str, listing: ExampleListing, read_json: Callable[[], bytes] | None = None
) -> list[str]:
    """Returns one caption per line, or a single one if the format or the JSON sidecar says so."""
    text = _decode_caption_file(content, name, listing.options).strip()
    if (
        text[:1].isdigit()
        and len(text) < 2**14
        and YOLO_BOXES.fullmatch(" ".join(text.split()[:5]))
    ):
        advice = "If they are bounding boxes, exclude them."
        listing.file_report.add_files("caption files of numbers", [name], advice)
    if "\n" in text and not listing.options.is_legacy and _is_single_caption(text):
        listing.file_report.add_files(
            "caption files with paragraphs or lists, read as one caption", [name]
        )
        return [text]
    if "\n" in text and read_json:
        with contextlib.suppress(UserError):  # The sidecar is only a hint.
            json_captions = parse_json_captions(read_json(), name, ReaderOptions()) or ()
            if normalize_captions(json_captions) == normalize_captions([text]):
                return [text]
    return text.split("\n")
