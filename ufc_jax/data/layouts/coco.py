"""COCO's layout: annotations/captions_train2017.json, with its images in train2017/."""

import collections
import re
from typing import Any

from ufc_jax.data.layouts.columns import to_captions

CAPTIONS_PATH = re.compile(r"(?P<root>.*?)annotations/captions_(?P<part>[a-z]+\d*)\.json")


def group_captions_by_image(name: str, record: dict[str, Any]) -> dict[int, tuple[str, list[str]]]:
    """Maps each image id in the parsed file `name` to the image's file name and captions."""
    captions = collections.defaultdict[int, list[str]](list)
    for annotation in record["annotations"]:
        captions[annotation["image_id"]] += to_captions(annotation["caption"], name)
    return {image["id"]: (image["file_name"], captions[image["id"]]) for image in record["images"]}
