"""The controls' evaluation tables, for a fake model that follows them exactly or not at all."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers import encode_image, make_noise_image, make_smoke_config
from ufc_jax.contracts.model import Model, TextToImageTask
from ufc_jax.data.dataset import Example
from ufc_jax.evaluation.controls import evaluate_controls, get_metric_columns
from ufc_jax.ufc_bert.controls.builtin import list_controls
from ufc_jax.ufc_bert.controls.guide import Guide

IMAGES = np.array([make_noise_image(2, 2, seed).resize((32, 32)) for seed in range(12)])


def make_example(pixels):
    content = encode_image(Image.fromarray(pixels))
    guide = Example("guide", (), lambda: content)
    return Example("image", ("a caption",), lambda: content, features={"guide": guide})


class FakeModel(Model):
    def __init__(self, follows_controls):
        self.follows_controls, self.record = follows_controls, {}
        self.controls = {control.name: control for control in [*list_controls(None), Guide]}
        self.config = make_smoke_config({"data.width": 32, "data.height": 32})

    def pictures(self, request):
        controls = request.controls if self.follows_controls else {}
        images = [make_noise_image(32, 32, request.seed + i) for i in range(len(request))]
        for pixels, box in controls.get("references", ()):
            images[0].paste(Image.fromarray(pixels).crop(box), (1, 3))
        if "extend" in controls:
            left, top, right, bottom = controls["extend"]
            crop = np.s_[top : 32 - bottom, left : 32 - right]
            return [x for x in IMAGES if np.array_equal(x[crop], controls["image"])]
        return [controls[name] for name in ("image", "guide") if name in controls] or images


@pytest.mark.parametrize("follows", [True, False])
def test_tables_tell_a_followed_control_from_an_ignored_one(follows, monkeypatch):
    monkeypatch.setattr("ufc_jax.metrics.lpips", lambda a, b, _: (a != b).mean((1, 2, 3)))
    model, examples = FakeModel(follows), [*map(make_example, IMAGES)]
    tables = evaluate_controls(model, {"model": TextToImageTask(model)}, examples, IMAGES, "", 1)
    rows = {title: table["model"][0] for title, table in tables.items()}
    gain, preserved = rows["Reference"]["reference_gain"], rows["Preservation"]
    assert gain > 30 if follows else gain == 0
    assert (preserved["psnr"] > 50, preserved["seam"] < 30, not preserved["lpips"]) == (
        follows,
    ) * 3
    assert rows["Seeds"]["variety"] > 0.9
    assert rows["Guide"]["guide_gain"] == pytest.approx(int(follows), abs=0.02)
    assert rows["Edit"]["lpips_to_source"] == pytest.approx(1 - follows, abs=0.02)
    assert rows["Edit"]["lpips_to_target"] > 0.9
    margin_fraction = 0 if follows else 1 - 16 * 11 / 32**2
    assert rows["Extension"]["lpips"] == pytest.approx(margin_fraction, abs=0.02)
    assert all(len(table) == 2 for table in tables.values())  # with the real images' row
    keys = {key for row in rows.values() for key in row}
    assert keys - get_metric_columns([model]).keys() == {"lpips", "psnr", "variety"}
