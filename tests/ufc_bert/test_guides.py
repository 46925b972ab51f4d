import itertools

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import ufc_jax
from tests.helpers import (
    NO_EVALS,
    TOY,
    enable_optimizations,
    encode_image,
    make_smoke_config,
    write_files,
)

pytestmark = pytest.mark.slow

POSITIONS = [*itertools.product((0, 4, 8), repeat=2)]


def draw_square(left, top, fill, outline=None, background="white"):
    image = Image.new("RGB", (16, 16), background)
    ImageDraw.Draw(image).rectangle((left, top, left + 7, top + 7), fill, outline)
    return image


def find_square(image):
    darkness = 255 - np.asarray(image.convert("L"), float)
    return max(POSITIONS, key=lambda x: darkness[x[1] : x[1] + 8, x[0] : x[0] + 8].sum())


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    """A dataset in diffusers' layout. Only the guide determines where the square is."""
    files, rows = {}, ["file_name,conditioning_image,text"]
    for i, position in enumerate(POSITIONS * 3):
        files[f"images/{i}.png"] = encode_image(draw_square(*position, "navy"))
        files[f"maps/of-{i}.png"] = encode_image(
            draw_square(*position, "lime", background="black").resize((32, 32))
        )
        rows.append(f"images/{i}.png,maps/of-{i}.png,a square")
    return write_files(
        tmp_path_factory.mktemp("squares"), files | {"metadata.csv": "\n".join(rows)}
    )


def train_model(dataset_path, workdir, **settings):
    defaults = {"data.path": dataset_path, "data.held_out": 0, "ufc_bert.fidelity_weight": 0}
    defaults |= {"ufc_bert.log_every": 200}
    with enable_optimizations():
        return ufc_jax.train(make_smoke_config(TOY | NO_EVALS | defaults | settings), workdir)


@pytest.fixture(scope="module")
def guided_model(dataset_path, tmp_path_factory):
    return train_model(
        dataset_path, tmp_path_factory.mktemp("run"), **{"data.guide": "conditioning_image"}
    )


def test_exported_model_follows_a_guide_column(guided_model, tmp_path):
    ufc_jax.export(guided_model.run.path, tmp_path / "export")
    model = ufc_jax.load(tmp_path / "export")
    guides = [draw_square(*position, "lime", background="black") for position in POSITIONS]
    assert [find_square(model.generate("a square", guide=x)[0]) for x in guides] == POSITIONS
    assert len({*map(find_square, model.generate("a square", num=16))}) > 3


def test_guide_is_aligned_with_the_extended_canvas(guided_model):
    guide = Image.new("RGB", (24, 16))
    guide.paste("lime", (16, 4, 24, 12))
    (wide,) = guided_model.generate(
        image=Image.new("RGB", (4, 16), "white"), extend=(0, 0, 20, 0), guide=guide
    )
    assert find_square(wide.crop((8, 0, 24, 16))) == (8, 4)


def test_fine_tuning_adds_sketches_and_starts_from_the_same_images(
    dataset_path, guided_model, tmp_path
):
    settings = {"data.guide": "sketch", "data.ignore": "maps", "data.caption_column": "text"}
    settings |= dict.fromkeys(("vqgan.pretrained", "ufc_bert.init_from"), guided_model.run.path)
    settings |= {"ufc_bert.optimiser": "muon"}  # both runs share one compiled step
    sketches = [draw_square(*position, None, "black").resize((64, 64)) for position in POSITIONS]
    untrained = train_model(
        dataset_path,
        tmp_path / "a",
        **settings,
        **{"ufc_bert.steps": 1, "ufc_bert.learning_rate": 1e-30},
    )
    expected = guided_model.generate("a square", num=8)
    assert untrained.generate("a square", num=8) == expected
    assert untrained.generate("a square", num=8, guide=sketches[0]) == expected

    tuned = train_model(
        dataset_path, tmp_path / "b", **settings, **{"ufc_bert.learning_rate": 1e-2}
    )
    for transform in (lambda x: x, ImageOps.invert):
        images = [
            x
            for sketch in sketches
            for x in tuned.generate("a square", guide=transform(sketch), num=8)
        ]
        assert np.mean([find_square(x) == POSITIONS[i // 8] for i, x in enumerate(images)]) > 0.8
