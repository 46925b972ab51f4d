"""Classifies the files that no reader used: harmless, worth reporting, or an error."""

import collections
import io
import re
from collections.abc import Iterable

from PIL import Image

from ufc_jax.data.file_tree import FileSet, get_suffix, strip_suffix
from ufc_jax.data.image_finder import ImageFinder
from ufc_jax.data.images import IMAGE_FORMATS, IMAGE_SUFFIXES
from ufc_jax.data.listing import ExampleListing
from ufc_jax.data.splits import has_split_keyword

HARMLESS_NAMES = re.compile(
    r"(.*/)?((readme|licen[cs]e|copying|notice|changelog|citation|requirements|terms)[^/]*"
    r"|(classes|classnames|example_(captions|filenames))\.txt|(captions|class_info)\.pickle"
    r"|(dataset_infos?|dataset_dict|state|sizes|_info|\d+_stats|(instances|person_keypoints"
    r"|panoptic|stuff|image_info)_[\w-]+)\.json)",
    re.IGNORECASE,
)
HARMLESS_CATEGORIES = {  # by suffix
    suffix: category
    for category, suffixes in {
        "documents": ".md .rst .pdf .html .htm .url .log",
        "code and settings": ".py .ipynb .sh .bat .toml .ini .cfg",
        "arrays and weights": ".npy .npz .pt .pth .ckpt .safetensors .model .cache .idx",
        "video and audio files": ".mp4 .mov .avi .mkv .webm .mp3 .wav .aae",
    }.items()
    for suffix in suffixes.split()
}
METADATA_CATEGORY = "metadata files"
ARCHIVE_SUFFIXES = {".tar", ".zip", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".arrow"}
ANY_TABLE_SUFFIXES = {*TABLE_SUFFIXES, ".xlsx", ".xls", ".ods", ".numbers", ".mat", ".db",
                      ".sqlite", ".h5", ".hdf5", ".feather"}  # fmt: skip
UNSUPPORTED_IMAGE_SUFFIXES = {".psd", ".svg", ".eps", ".jxl", ".exr", ".hdr", ".tga", ".dds",
                              ".dcm", ".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf",
                              ".orf", ".rw2"}  # fmt: skip
# By suffix: the category and advice for files that are an error whatever they contain.
ERROR_CATEGORIES = {
    **dict.fromkeys(IMAGE_SUFFIXES, ("images outside the shards", "Keep one copy of the data.")),
    **dict.fromkeys(ARCHIVE_SUFFIXES, ("archives", "Unpack them, or keep one copy of the data.")),
    **dict.fromkeys(
        UNSUPPORTED_IMAGE_SUFFIXES,
        ("images in an unsupported format", "Convert them to PNG or JPEG."),
    ),
    **dict.fromkeys(
        ANY_TABLE_SUFFIXES,
        ("tables that are not read", "If one has the captions, save it as metadata.csv."),
    ),
}
IMAGE_NAME = re.compile(
    rf"\w({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b".encode(), re.IGNORECASE
)
# Lines of an id and an image path, as in CUB's images.txt. The last line may be truncated.
ID_LIST = re.compile(rb"(?:\d+[ \t]+\S+\r?\n)+(?:\d+[ \t]*\S*)?\s*")
MAX_SNIFFED_FILES = 20  # for each unknown suffix


def is_harmless(name: str) -> bool:
    suffix = get_suffix(name)
    is_data = suffix in IMAGE_SUFFIXES or suffix in ARCHIVE_SUFFIXES or suffix in TABLE_SUFFIXES
    return suffix in HARMLESS_CATEGORIES or (not is_data and bool(HARMLESS_NAMES.fullmatch(name)))


def _has_image_header(head: bytes) -> bool:
    try:
        Image.open(io.BytesIO(head), formats=IMAGE_FORMATS)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        # Any other error means that a known header continues after `head`, or is invalid.
        return not isinstance(error, Image.UnidentifiedImageError)
    return True


def report_unused_files(
    names: Iterable[str],
    files: FileSet,
    listing: ExampleListing,
    finder: ImageFinder,
    *,
    has_captions: bool,
    has_splits: bool,
) -> None:
    """Adds `names` to the file report. The flags describe the data without these files."""
    report, unknown_by_suffix = listing.file_report, collections.defaultdict(list)
    needs_captions = listing.options.needs_captions

    def is_sidecar(name: str) -> bool:
        return bool(finder.find_exact(strip_suffix(name)))

    for name in names:
        suffix = get_suffix(name)
        if is_harmless(name):
            report.add_files(HARMLESS_CATEGORIES.get(suffix, METADATA_CATEGORY), [name])
        elif name in files.broken_links:
            report.add_files("broken links", [name], "Repair or delete them.")
        elif suffix in ERROR_CATEGORIES and (needs_captions or suffix not in ANY_TABLE_SUFFIXES):
            category, advice = ERROR_CATEGORIES[suffix]
            report.add_files(category, [name], advice)
        elif has_split_keyword(name.rpartition("/")[2]) and not (has_splits or is_sidecar(name)):
            advice = "List the names of the held-out images in test.txt, one per line."
            report.add_files("files that could contain splits", [name], advice)
        else:
            unknown_by_suffix[suffix].append(name)

    for suffix, group in unknown_by_suffix.items():
        category = f"{suffix} files" if suffix else "files with no suffix"
        largest = sorted(group, key=files.get_size, reverse=True)[:MAX_SNIFFED_FILES]
        heads = {name: files.read_head(name) for name in largest}
        image_lists = [
            name
            for name, head in heads.items()
            if IMAGE_NAME.search(head)
            and not is_sidecar(name)
            and (has_split_keyword(name) or not ID_LIST.fullmatch(head))
        ]
        if images := [name for name, head in heads.items() if _has_image_header(head)]:
            advice = "Give them an image suffix, such as .png."
            report.add_files(
                f"{category} that are images", dict.fromkeys([*images, *group]), advice
            )
        elif needs_captions and not has_captions:
            advice = "Set data.caption_column to their suffix, or to 'folder' or 'none'."
            report.add_files(f"{category} that could contain captions", group, advice)
        elif needs_captions and image_lists:
            advice = "If they contain captions or splits, save them as CSV with a header."
            report.add_files(f"{category} that list images", image_lists, advice)
        else:
            report.add_files(f"{category} that are not read", group)
