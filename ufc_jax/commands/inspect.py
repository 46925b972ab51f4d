"""Report how training would read a data set, and save a grid of its images."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING

from ufc_jax.commands.flags import check_writable, parse_local_path
from ufc_jax.errors import UserError
from ufc_jax.filesystem import resolve_path
from ufc_jax.optional_imports import block_import

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from ufc_jax.data.dataset import Dataset

PREVIEW_IMAGE_COUNT = 32
MAX_MEASURED_IMAGES = 100_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any setting can follow, as in --config.data.caption_column=NAME."
    parser.add_argument("--data", help="the data's path (default: the config's)")
    parser.add_argument("--config", default="m2c", help="for the sizes (default: m2c)")
    parser.add_argument(
        "--out", type=parse_local_path, default="inspect.png", help="(default: inspect.png)"
    )


def _format_range(values: Sequence[int]) -> str:
    return f"{min(values):,} to {max(values):,}, median {median_low(values):,}"


def _print_section(label: str, lines: Sequence[str]) -> None:
    for i, line in enumerate(lines):  # a file name need not be valid UTF-8
        print(f"{'' if i else label:10}{line.encode(errors='backslashreplace').decode()}")


def _make_tokenizer(
    text_config: ConfigDict, training_captions: Sequence[str]
) -> Callable[[str], list[int]]:
    """Returns a function from a caption to token ids. Only `text.encoder` imports JAX."""
    if text_config.encoder:
        from ufc_jax.text.encoder import PretrainedTextEncoder
        from ufc_jax.text.reader import CaptionReader

        encoder = PretrainedTextEncoder.from_source(text_config.encoder)
        return CaptionReader(encoder, text_config.length).tokenize_text

    from ufc_jax.text.tokenizer import Tokenizer

    return Tokenizer.train(training_captions, text_config.vocabulary).encode


def _print_statistics(dataset: Dataset, text_config: ConfigDict) -> None:
    """Prints the ranges of the image sizes and the caption lengths."""
    from ufc_jax.data.batches import map_in_parallel
    from ufc_jax.data.dataset import select_evenly_spaced
    from ufc_jax.data.images import get_upright_size
    from ufc_jax.text.tokenizer import MAX_TRAINING_CAPTIONS

    subset = dataset.take(select_evenly_spaced(range(len(dataset)), MAX_MEASURED_IMAGES))
    widths, heights = zip(
        *map_in_parallel(lambda x: get_upright_size(x.read()), subset), strict=True
    )
    note = f", among {len(subset):,}" if len(subset) < len(dataset) else ""
    print(f"width     {_format_range(widths)}{note}\nheight    {_format_range(heights)}{note}")
    counts = dataset.count_captions()
    print(f"captions  {counts.sum():,} ({(counts == 0).sum():,} images have none)")
    if captions := dataset.select_captions(MAX_TRAINING_CAPTIONS):
        training_captions = dataset.get_split("train").select_captions(MAX_TRAINING_CAPTIONS)
        tokenize = _make_tokenizer(text_config, training_captions or captions)
        lengths, max_length = [len(tokenize(x)) for x in captions], text_config.length
        truncated_count = sum(length > max_length for length in lengths)
        print(f"tokens    {_format_range(lengths)}; {truncated_count:,} cut at {max_length}")


def _save_preview(dataset: Dataset, data_config: ConfigDict, path: Path) -> None:
    from ufc_jax.data.dataset import Example, select_evenly_spaced
    from ufc_jax.data.images import fit_image
    from ufc_jax.settings.common import get_resize_options
    from ufc_jax.visualization.image_grid import GridCell, make_sectioned_grid

    cells = []
    for example in select_evenly_spaced(dataset, PREVIEW_IMAGE_COUNT):
        caption = next(iter(example.captions), "(no caption)")
        image_features = [x for x in example.features.items() if isinstance(x[1], Example)]
        for label, source in [(caption, example), *image_features]:
            cells.append(GridCell(fit_image(source.image, *get_resize_options(data_config)), label))
    title = f"Training inputs: {data_config.width}x{data_config.height}, by {data_config.fit}"
    # PNG's default compression level is several times slower.
    make_sectioned_grid([(title, cells)], 8).save(path, compress_level=1)


def run(args: argparse.Namespace) -> None:
    import pyarrow as pa
    from PIL import Image

    from ufc_jax.data.file_report import UnusedFilesError
    from ufc_jax.data.reading import read_configured_dataset
    from ufc_jax.pipeline.configs import find_invalid_settings, load_config, raise_setting_problems

    config = load_config(args.config, args.overrides)
    config.data.path = args.data or config.data.path
    if not config.data.path:
        raise UserError("Pass --data=PATH.")
    raise_setting_problems([*find_invalid_settings(config)])
    output_path, data_path = resolve_path(args.out), resolve_path(config.data.path)
    if output_path.name != "inspect.png" and output_path.is_relative_to(data_path):
        raise UserError(f"{args.out} would become part of the data set. Choose another --out.")
    if output_path.suffix.lower() not in Image.registered_extensions() or output_path.is_dir():
        raise UserError(f"--out takes an image file name, such as grid.png, not {args.out}.")
    check_writable(output_path.parent)
    # pyarrow's first array imports pandas if it can, which takes longer than reading the data.
    with block_import("pandas"):
        pa.array([])
    try:
        dataset = read_configured_dataset(config.data)
    except UnusedFilesError as error:
        _print_section("files", error.file_report.format_lines())
        raise
    print(f"layout    {dataset.layout}")
    splits = ", ".join(f"{count:,} {split}" for split, count in dataset.count_by_split().items())
    print(f"examples  {len(dataset):,} ({splits})")
    _print_section("files", dataset.account.format_lines())
    if dataset:
        _print_statistics(dataset, config.text)
    skipped_fraction = len(dataset.skipped) / (len(dataset) + len(dataset.skipped))
    limit_note = f"training stops above {config.data.max_unreadable:.0%}"
    print(f"skipped   {len(dataset.skipped):,} ({skipped_fraction:.1%}; {limit_note})")
    _print_section("", [*dataset.skipped, *dataset.notes])
    if not dataset:
        raise UserError(f"{config.data.path} has no usable example.")
    _save_preview(dataset, config.data, args.out)
    print(f"preview   {args.out}")
