"""Writes generated images as PNG files, with the request in their metadata."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ufc_jax.contracts.model import Model
from ufc_jax.contracts.request import GenerationRequest
from ufc_jax.filesystem import create_exclusive, write_atomic


def to_json_value(value: Any, is_image: bool = False) -> object:
    """Converts a control's value to JSON. A path loses its directory, which may be private."""
    if isinstance(value, list | tuple):
        return [to_json_value(item, is_image) for item in value]
    if isinstance(value, os.PathLike) or (is_image and isinstance(value, str)):
        return Path(value).name
    if dataclasses.is_dataclass(value):
        return {key: to_json_value(item, is_image) for key, item in vars(value).items()}
    return value if isinstance(value, str | int | float) else getattr(value, "__name__", None)


def _make_metadata(model: Model, request: GenerationRequest, index: int) -> PngInfo:
    settings: dict[str, object] = {"model": model.name, "step": model.checkpoint}
    settings |= {"num": int(request.num), "place": index}
    for name, value in request.controls.items():
        settings[name] = to_json_value(value, model.controls[name].is_picture)
    metadata = PngInfo()
    metadata.add_itxt("prompt", request.texts[index // request.num])
    metadata.add_text("seed", str(request.seed))
    metadata.add_itxt("settings", json.dumps(settings))
    return metadata


class ImageWriter:
    """Numbers its files after those already in the directory `path`, so none is overwritten."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        matches = (re.match(r"\d+", file.name) for file in path.iterdir())
        self.path = path
        self.numbers = itertools.count(max((int(x[0]) + 1 for x in matches if x), default=0))

    def write_images(
        self, model: Model, request: GenerationRequest, images: Iterable[Image.Image]
    ) -> Iterator[Path]:
        for index, image in enumerate(images):
            text = request.texts[index // request.num]
            slug = "-".join(re.findall(r"\w+", text.lower()))[:50]
            image.save(png := io.BytesIO(), "PNG", pnginfo=_make_metadata(model, request, index))
            for number in self.numbers:
                path = self.path / f"{number:04d}-{slug or 'picture'}.png"
                with contextlib.suppress(FileExistsError):  # another process may write here too
                    create_exclusive(path, png.getvalue())
                    break
            if index % request.num == 0 and (graph := model.illustrate_prompt(text)):
                # A PNG would be mistaken for a generated image by readers of the directory.
                graph.save(pdf := io.BytesIO(), "PDF", quality=90)
                write_atomic(path.with_suffix(".graph.pdf"), pdf.getvalue())
            yield path
