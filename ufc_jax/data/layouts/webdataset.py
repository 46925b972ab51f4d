"""WebDataset: tar shards in which a sample's members share their name up to its first dot.

The rest of a member's name is its field, such as "jpg" or "depth.png".
"""

import collections
import posixpath
from typing import Any

from ufc_jax.data.decoding import MAX_LINE_BYTES, decode_unicode
from ufc_jax.data.file_store import FileStore, RecordLocation, call_with_retry
from ufc_jax.data.file_tree import get_directory, is_system_path
from ufc_jax.data.images import IMAGE_SUFFIXES
from ufc_jax.data.layouts.captions import (
    TEXT_SUFFIXES,
    parse_json_captions,
    parse_json_columns,
    parse_text_captions,
)
from ufc_jax.data.layouts.columns import parse_numbers
from ufc_jax.data.listing import ExampleListing
from ufc_jax.data.splits import infer_directory_splits, select_most_held_out
from ufc_jax.data.tar import TarMember, read_members, resolve_links
from ufc_jax.data.unused_files import HARMLESS_CATEGORIES, METADATA_CATEGORY, is_harmless
from ufc_jax.errors import UserError

TEXT_EXTENSIONS = {suffix[1:] for suffix in TEXT_SUFFIXES}
CAPTION_EXTENSIONS = {*TEXT_EXTENSIONS, "json"}
IMAGE_EXTENSIONS = {suffix[1:] for suffix in IMAGE_SUFFIXES}
LEGACY_TYPE_FLAGS = (b"0", b"7")

Sample = dict[str, TarMember]  # by field


def _read_shard(store: FileStore, shard: str) -> list[TarMember]:
    """Lists the members, and reads the content of those that may be text."""
    members = []
    with store.open_file(shard) as file:
        for member in read_members(file):
            extension = member.path.rpartition(".")[2].lower()
            if extension not in IMAGE_EXTENSIONS and f".{extension}" not in HARMLESS_CATEGORIES:
                member = member._replace(content=file.read(min(member.size, MAX_LINE_BYTES + 1)))
            members.append(member)
    return members


def _group_by_key(members: list[TarMember]) -> dict[str, list[tuple[str, TarMember]]]:
    """Returns the (field, member) pairs of each sample key."""
    samples = collections.defaultdict(list)
    for member in members:
        if member.path[0] in "./~" or "/" in member.path:
            member = member._replace(path=posixpath.normpath(member.path))
        if not is_system_path(path := member.path):
            dot = path.find(".", path.rfind("/") + 1)
            key, field = (path[:dot], path[dot + 1 :].lower()) if dot > 0 else (path, "")
            samples[key].append((field, member))
    return samples


def _split_dotted_names(sample: Sample) -> list[Sample]:
    """Makes "v1.2.jpg" and "v1.2.txt" a separate sample, although the format's key is "v1"."""
    groups = collections.defaultdict[str, Sample](dict)
    for field, member in sample.items():
        prefix, _, extension = field.rpartition(".")
        groups[prefix][extension] = member
    are_complete = all(
        IMAGE_EXTENSIONS & group.keys() and CAPTION_EXTENSIONS & group.keys()
        for group in groups.values()
    )
    return [*groups.values()] if are_complete or len(groups) == 1 else [sample]


def _get_column_name(field: str) -> str:
    """Converts "depth.png" to "depth", and leaves "cls" unchanged."""
    return field.rpartition(".")[0] or field


def _select_fields(sample: Sample, column: str, default_extensions: set[str]) -> list[str]:
    if column := column.lower().lstrip("."):
        return [field for field in sample if column in (field, _get_column_name(field))]
    return [field for field in sample if field.rpartition(".")[2] in default_extensions]


def _get_location(shard: str, member: TarMember) -> RecordLocation:
    return RecordLocation(shard, "span", member.start, member.size)


def _read_features(
    shard: str, sample: Sample, images: Sample, listing: ExampleListing
) -> dict[str, Any]:
    """A sample's columns are its members and its JSON's keys. `label` defaults to `cls`."""
    row: dict[str, Any] = {"label": sample["cls"]} if "cls" in sample else {}
    row |= {_get_column_name(field): member for field, member in sample.items() if field != "json"}
    options, record = listing.options, sample.get("json")
    if record and options.feature_columns:
        row |= parse_json_columns(record.content, f"{shard}/{record.path}", options)
    row |= {
        _get_column_name(field): _get_location(shard, images[field]) for field in reversed(images)
    }
    features = listing.select_features(row)
    for feature, value in features.items():
        if isinstance(value, TarMember):
            text = decode_unicode(value.content, f"{shard}/{value.path}", options.encoding)
            (features[feature],) = parse_numbers([text.strip()])
    return features


def _report_missing_image(names: list[str], sample: Sample, listing: ExampleListing) -> None:
    if all(map(is_harmless, names)):
        listing.file_report.add_files(METADATA_CATEGORY, names)
    elif sample.keys() <= CAPTION_EXTENSIONS:
        listing.skipped.append(f"{names[0]} has no image.")
    else:
        advice = "If one is an image, set data.image_column to its suffix."
        listing.file_report.add_files("members of samples with no image", names, advice)


def _list_sample(shard: str, sample: Sample, split: str | None, listing: ExampleListing) -> None:
    options, columns, report = listing.options, listing.options.columns, listing.file_report
    paths = {field: f"{shard}/{member.path}" for field, member in sample.items()}
    feature_images = {
        field: member
        for field, member in (sample.items() if columns.features else ())
        if columns.is_feature(column := _get_column_name(field))
        and (columns.needs_image(column) or field.rpartition(".")[2] in IMAGE_EXTENSIONS)
    }
    sample = {field: member for field, member in sample.items() if field not in feature_images}
    if not (images := _select_fields(sample, options.image_column, IMAGE_EXTENSIONS)):
        return _report_missing_image([*paths.values()], sample, listing)
    name, record = paths[images[0]], sample.get("json")
    if len(images) > 1:
        advice = f"Set data.image_column to one of {images}."
        return report.add_files("samples with several images", [name], advice)
    texts = _select_fields(sample, options.caption_column, TEXT_EXTENSIONS)
    texts = [field for field in texts if field not in ("json", *images)]
    for field in sample:
        if field not in (*images, *texts, "json") and not (
            columns.is_feature(_get_column_name(field))
            or (field == "cls" and columns.is_feature("label"))
        ):
            report.add_files(f".{field} members, not read", [paths[field]])
            listing.has_text |= bool(sample[field].content)
    listing.has_text |= bool(record or texts)
    if len(texts) > 1 and options.needs_captions:
        advice = f"Set data.caption_column to one of {texts}."
        return report.add_files("samples with several kinds of caption", [name], advice)
    captions: list[str] | None = None
    try:
        features = (
            _read_features(shard, sample, feature_images, listing) if columns.features else {}
        )
        if not options.needs_captions:
            captions = []
        elif texts:
            read_json = (lambda: record.content) if record else None
            captions = parse_text_captions(
                sample[texts[0]].content, paths[texts[0]], listing, read_json
            )
        elif record:
            captions = parse_json_captions(record.content, paths["json"], options)
    except UserError as error:
        return listing.skip_example(error)
    listing.add_example(name, captions, split, _get_location(shard, sample[images[0]]), features)


def list_tar(
    store: FileStore, listing: ExampleListing, shard: str, shard_split: str | None
) -> None:
    try:
        members = call_with_retry(_read_shard, store, shard)
    except (OSError, ValueError) as error:
        raise UserError(f"{shard} is not a complete, uncompressed tar file: {error}.") from error
    if listing.options.is_legacy:
        members = [member for member in members if member.type_flag in LEGACY_TYPE_FLAGS]
    samples = _group_by_key(resolve_links(members))
    directory_splits = infer_directory_splits({*map(get_directory, samples)})
    for key, pairs in samples.items():
        if len(sample := dict(pairs)) < len(pairs):
            listing.skipped.append(f"{shard} has several samples named {key}.")
        elif link := next((member for member in sample.values() if member.target), None):
            listing.skipped.append(
                f"{shard}/{link.path} links to {link.target}, outside the shard."
            )
        else:
            split = select_most_held_out(shard_split, directory_splits[get_directory(key)].split)
            is_single = listing.options.image_column or not any("." in field for field in sample)
            for part in [sample] if is_single else _split_dotted_names(sample):
                _list_sample(shard, part, split, listing)
