"""Reads COCO's captions and bounding boxes without reading any image."""

import collections
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ufc_jax.data.file_tree import FileTree, get_suffix, resolve_data_path
from ufc_jax.data.layouts.coco import group_captions_by_image
from ufc_jax.data.listing import normalize_captions
from ufc_jax.data.splits import parse_split_name
from ufc_jax.errors import UserError

CAPTIONS_PATH = re.compile(r"(?P<root>.*?)(annotations/)?captions_(?P<part>[a-z]+\d*)\.json")

BoxCorners = tuple[float, float, float, float]  # left, top, right, bottom


class AnnotatedImage(NamedTuple):
    captions: tuple[str, ...]
    boxes: tuple[tuple[str, BoxCorners], ...] = ()  # (class name, corners)


def _make_json_readers(path: str) -> dict[str, Callable[[], bytes]]:
    """Covers the JSON files in a directory or zip file, or one captions and instances pair."""
    store, file, _ = resolve_data_path(path)
    match = re.fullmatch(r"(.*)(?:captions|instances)(_\w+\.json)", file)
    files = FileTree(store, "" if match else file).to_file_set()
    if get_suffix(file) == ".zip":
        files = files.expand_zips([file], as_directories=False)
    pair = match and [match[1] + kind + match[2] for kind in ("captions", "instances")]
    names = (name for name in pair or files.names if name.endswith(".json") and name in files)
    return {name: partial(files.read, name) for name in names}


def _drop_segmentation(annotation: dict[str, Any]) -> dict[str, Any]:
    annotation.pop("segmentation", None)  # It would take most of the memory.
    return annotation


def _parse_boxes(content: bytes) -> dict[int, list[tuple[str, BoxCorners]]]:
    instances = json.loads(content, object_hook=_drop_segmentation)
    class_names = {category["id"]: category["name"] for category in instances["categories"]}
    boxes = collections.defaultdict(list)
    for box in instances["annotations"]:
        if not box.get("iscrowd"):
            left, top, width, height = map(float, box["bbox"])
            boxes[box["image_id"]].append(
                (class_names[box["category_id"]], (left, top, left + width, top + height))
            )
    return boxes


def read_annotations(path: str) -> dict[str, AnnotatedImage]:
    """Reads the COCO annotations at `path`, of the training split alone if there is one.

    The keys are the example names that `read_dataset` gives. The result is empty if `path` has no
    COCO captions.
    """
    file, images = path, dict[str, AnnotatedImage]()
    try:
        readers = _make_json_readers(path)
        matches = [*filter(None, map(CAPTIONS_PATH.fullmatch, readers))]
        train_matches = [match for match in matches if parse_split_name(match["part"]) == "train"]
        for match in train_matches or matches:
            file = "instances_".join(match[0].rsplit("captions_", 1))
            boxes = _parse_boxes(readers[file]()) if file in readers else {}
            file = match[0]
            by_id = group_captions_by_image(file, json.loads(readers[file]()))
            for image_id, (name, captions) in by_id.items():
                images[f"{match['root']}{match['part']}/{name}"] = AnnotatedImage(
                    normalize_captions(captions), tuple(boxes.get(image_id, ()))
                )
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} does not contain COCO annotations: {error!r}") from error
    return images
