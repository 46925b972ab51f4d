"""Infers one `GuideEncoding` for a data set from the values in all its guides."""

import io
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from ufc_jax.data.images import IMAGE_FORMATS, GuideEncoding, get_gray_values

MAX_CLASSES = 64  # in one label map. Continuous-tone images have more gray levels.
MIN_LEVEL_GAP = 16  # A network can hardly distinguish gray levels that are closer.
INVALID_DEPTH = 2**16 - 1  # Sensors write it where they have no measurement.


class GuideStatistics(NamedTuple):
    maximum: float  # over the guides with more than 8 bits
    levels: list[int] | None  # the gray levels in use, or None if a guide is not a label map


def measure_guide(content: bytes) -> GuideStatistics:
    """Computes the statistics of an image file that is known to be readable."""
    with Image.open(io.BytesIO(content), formats=IMAGE_FORMATS) as image:
        values = None if image.format == "JPEG" else get_gray_values(image)
    if values is None:
        return GuideStatistics(0, None)
    maximum = 0.0
    if values.dtype != np.uint8:
        maximum = float(
            values.max(where=np.isfinite(values) & (values != INVALID_DEPTH), initial=0)
        )
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > 255:
            return GuideStatistics(maximum, None)
    levels = np.flatnonzero(np.bincount(values.ravel())).tolist()
    return GuideStatistics(maximum, levels if len(levels) <= MAX_CLASSES else None)


def merge_statistics(statistics: Iterable[GuideStatistics]) -> GuideStatistics:
    maximum, levels, is_labels = 0.0, set[int](), True
    for item in statistics:
        maximum, is_labels = max(maximum, item.maximum), is_labels and item.levels is not None
        levels.update(item.levels or ())
    return GuideStatistics(maximum, sorted(levels) if is_labels else None)


def infer_encoding(statistics: GuideStatistics) -> GuideEncoding:
    levels = statistics.levels
    if levels and levels[0] < MIN_LEVEL_GAP and (np.diff(levels) < MIN_LEVEL_GAP).any():
        return GuideEncoding(white=255, is_labels=True)
    return GuideEncoding(white=statistics.maximum)
