"""`score`: compares a set of generated images with a set of real ones."""

import io
import os
import posixpath
import re
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ufc_jax.data.batches import map_in_parallel
from ufc_jax.data.dataset import Dataset, Example, get_first_captions, select_evenly_spaced
from ufc_jax.data.images import fit_image
from ufc_jax.data.layouts.memory import IN_MEMORY_LAYOUT
from ufc_jax.data.reading import read_dataset
from ufc_jax.errors import UserError, convert_io_errors
from ufc_jax.evaluation.networks import DISABLED, MetricNetworks, extract_features
from ufc_jax.evaluation.scorers import (
    MATCH_COUNT,
    CopyDetector,
    InceptionScorer,
    compute_pair_metrics,
)
from ufc_jax.evaluation.tables import REAL_ROW, merge_tables, split_by_topic
from ufc_jax.filesystem import fetch_local_copy, to_path
from ufc_jax.metrics.estimates import estimate_means
from ufc_jax.metrics.features import Dinov2
from ufc_jax.metrics.realism import RealismScorer
from ufc_jax.metrics.report import Metrics, Report
from ufc_jax.metrics.text_alignment import TextAlignmentScorer
from ufc_jax.nets.lpips import MIN_LPIPS_SIZE
from ufc_jax.parallel.batched_inference import concatenate_batches
from ufc_jax.settings.common import DINOV2, INCEPTION, SIGLIP, VGG
from ufc_jax.visualization.image_grid import make_sectioned_grid

MAX_PAIR_SIZE = 1024  # pixels on the longer side; VGG needs a gigabyte per million pixels
MIN_BASELINE_COUNT = 4  # the baseline compares two halves of the real images
NODE_GRAPH = re.compile(r'\s*\{\s*"')  # JSON, which ComfyUI saves in a PNG's `prompt` chunk


def _read_array_file(source: Any) -> Any:
    """Returns the images in a .npy or .npz file, and any other `source` unchanged."""
    if not (isinstance(source, str | os.PathLike) and str(source).endswith((".npy", ".npz"))):
        return source
    try:
        content = np.load(fetch_local_copy(to_path(source)), mmap_mode="r")
        arrays = [content] if isinstance(content, np.ndarray) else [*content.values()]
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{source} is not a file of NumPy arrays: {error}") from error
    batches = [array for array in arrays if np.ndim(array) == 4 and array.dtype == np.uint8]
    if len(batches) != 1 or batches[0].shape[-1] not in (1, 3, 4):
        shapes = ", ".join(f"{x.dtype} {x.shape}" for x in map(np.asarray, arrays))
        raise UserError(f"{source} must hold one uint8 array [n, height, width, 3], not {shapes}.")
    return batches[0]


def _load_images(examples: Sequence[Example]) -> list[np.ndarray]:
    return map_in_parallel(lambda example: np.asarray(example.image), examples)


# The chunks are small, since these images are loaded at their original size.
_extract_real = partial(extract_features, load_images=_load_images, chunk_size=32)
_extract_generated = partial(_extract_real, use_cache=False)


def _pair_examples(real: Dataset, generated: Dataset) -> list[tuple[Example | None, Example]]:
    """Pairs each generated example with a real one: files by name, and sequences by index."""
    if real.layout == generated.layout == IN_MEMORY_LAYOUT:
        is_aligned = len(real) == len(generated) and not (real.skipped or generated.skipped)
        return [(real[i] if is_aligned else None, example) for i, example in enumerate(generated)]
    by_stem = {posixpath.splitext(example.name)[0]: example for example in real}
    return [(by_stem.get(posixpath.splitext(example.name)[0]), example) for example in generated]


def _compare_pair(real: Example, generated: Example, vgg: str) -> dict[str, np.ndarray] | None:
    if min(size := (image := generated.image).size) < MIN_LPIPS_SIZE:
        return None
    if max(size) > MAX_PAIR_SIZE:
        width, height = (max(side * MAX_PAIR_SIZE // max(size), MIN_LPIPS_SIZE) for side in size)
        size = width, height
    a, b = (np.asarray(fit_image(x, size, "crop"))[None] for x in (real.image, image))
    return compute_pair_metrics(a, b, vgg)


def _find_caption(generated: Example, real: Example | None) -> str:
    """Returns its caption, or else the prompt in its PNG metadata, or else `real`'s caption."""
    with Image.open(io.BytesIO(generated.read())) as image:
        prompt = str(image.info.get("prompt", ""))
    prompt = "" if NODE_GRAPH.match(prompt) else prompt
    return next(filter(None, [*generated.captions, prompt, *(real.captions if real else ())]), "")


def _score_realism(
    network: Dinov2, real: Dataset, generated: Dataset
) -> tuple[Metrics, Metrics, Image.Image]:
    """Returns the generated images' metrics, the baseline's, and the grid for nearest.png."""
    real_features, features = _extract_real(network, real), _extract_generated(network, generated)
    detector = CopyDetector(real, real_features, held_out_features=None)
    has_baseline = len(real) >= MIN_BASELINE_COUNT
    baseline = RealismScorer(real_features[::2])(real_features[1::2]) if has_baseline else {}
    matches = [
        match._replace(generated=np.asarray(match.generated.image))
        for match in detector.find_matches(features, generated)
    ]
    title, cells = detector.make_grid_section("Generated", matches, _load_images)
    thumbnails = [
        x._replace(image=fit_image(x.image, network.input_size or x.image.size, "pad"))
        for x in cells
    ]
    grid = make_sectioned_grid([(title, thumbnails)], column_count=MATCH_COUNT)
    return RealismScorer(real_features)(features) | detector(features), baseline, grid


@convert_io_errors()
def score(
    real: Any,
    generated: Any,
    *,
    captions: bool = False,
    subset: int = 128,
    inception: str = INCEPTION,
    vgg: str = VGG,
    dinov2: str = DINOV2,
    siglip: str = SIGLIP,
) -> Report:
    """Computes FID, KID, IS, realism and text alignment for two sets of images.

    Files with the same name, or images at the same index of equally long sequences, are also
    compared in pairs by LPIPS, PSNR and SSIM. docs/evaluation.md defines each metric.

    Args:
        real: A path in any data layout, a .npy or .npz file, or a sequence of PIL images or uint8
            arrays.
        generated: The generated images, in any of the same forms.
        captions: Whether to read captions as training does. Without them, text alignment uses the
            prompts that `generate` saves in its PNG files.
        subset: The number of images for the text alignment metrics.
        inception: Inception-v3's weights: `hf://org/name`, a directory, or pytorch-fid's file.
        vgg: VGG16's weights, for LPIPS: `hf://org/name` or a directory.
        dinov2: DINOv2's weights, or "none" to skip the realism metrics.
        siglip: SigLIP's weights, or "none" to skip the text alignment metrics.

    Returns:
        Tables with a row for the generated images, and a baseline row that compares one half of
        the real images with the other.

    Raises:
        UserError: If a set cannot be read or has fewer than two images.
    """
    options = {"caption_column": "" if captions else "none", "unmatched": "keep"}
    real, generated = (read_dataset(_read_array_file(x), **options) for x in (real, generated))
    if min(len(real), len(generated)) < 2:
        raise UserError(
            f"Got {len(real)} real and {len(generated)} generated images; each set needs at least"
            " two."
        )
    pairs = _pair_examples(real, generated)
    prompted = [
        (y, text) for x, y in select_evenly_spaced(pairs, subset) if (text := _find_caption(y, x))
    ]
    siglip = siglip if len(prompted) > 1 else DISABLED
    networks = MetricNetworks(inception, vgg, dinov2, siglip, real[0].image.size)

    real_features, real_logits = _extract_real(networks.inception, real)
    metrics = InceptionScorer(real_features)(*_extract_generated(networks.inception, generated))
    baseline, figures = Metrics(), dict[str, Image.Image]()
    if len(real) >= MIN_BASELINE_COUNT:
        baseline = InceptionScorer(real_features[::2])(real_features[1::2], real_logits[1::2])
    pair_metrics = [*filter(None, (_compare_pair(x, y, vgg) for x, y in pairs if x))]
    metrics |= estimate_means(**concatenate_batches(pair_metrics)) if pair_metrics else {}
    if networks.dinov2:
        realism, real_realism, figures["nearest"] = _score_realism(networks.dinov2, real, generated)
        metrics, baseline = metrics | realism, baseline | real_realism
    if network := networks.siglip:
        examples, prompts = zip(*prompted, strict=True)
        metrics |= TextAlignmentScorer(network, prompts)(_extract_generated(network, examples))
        if len(captioned := select_evenly_spaced([x for x in real if x.captions], subset)) > 1:
            scorer = TextAlignmentScorer(network, get_first_captions(captioned))
            baseline |= scorer(_extract_real(network, captioned))
    method = {
        "real_pictures": len(real),
        "made_pictures": len(generated),
        "skipped": len(real.skipped) + len(generated.skipped),
        "pairs": len(pair_metrics),
    } | networks.describe_networks()
    tables = split_by_topic({"Scores": {"Made against real": [metrics], REAL_ROW: [baseline]}})
    return Report(method, merge_tables({"": tables}, [REAL_ROW]), figures)
