import itertools

import numpy as np
import pytest
from PIL import Image

import ufc_jax
from tests.helpers import BLUE, RED, classify_colors, make_noise_image
from ufc_jax.ufc_bert.controls import strength
from ufc_jax.ufc_bert.controls.extend import list_windows


def find_changed_pixels(result, image):
    return (np.asarray(result) != np.asarray(image)).any(-1)


@pytest.mark.parametrize("size", [(16, 16), (64, 64), (70, 33)])
def test_changed_fraction_grows_with_strength(model, size):
    image = make_noise_image(*size)
    edits = [model.generate("cat", image=image, strength=x)[0] for x in (0, 0.25, 0.5, 1)]
    fractions = [find_changed_pixels(x, image).mean() for x in edits]
    assert fractions[0] == 0 and fractions[-1] > 0.99
    assert all(a < b for a, b in itertools.pairwise(fractions))
    if size[0] == size[1]:
        assert fractions[1:3] == pytest.approx([0.25, 0.5], abs=0.02)


def test_full_strength_ignores_the_image(model):
    assert model.generate("cat", image=make_noise_image(16, 16), strength=1) == model.generate(
        "cat"
    )


def test_text_value_is_parsed_like_a_flag(model):
    expected = model.request(image="a.png", strength=0.5, keep=[(0, 0, 8, 8)])
    assert model.request(image="a.png", strength="0.5", keep=["0,0,8,8"]) == expected


def test_edit_yields_its_first_image_before_it_scores_every_row(model, monkeypatch):
    row_counts, mask_least_likely = [], strength.mask_least_likely

    def count_rows(edit, generation, inputs):
        row_counts.append(len(inputs.keys))
        return mask_least_likely(edit, generation, inputs)

    monkeypatch.setattr(strength, "mask_least_likely", count_rows)
    monkeypatch.setattr("ufc_jax.ufc_bert.hook_types.CHUNK_ROWS", 1)
    next(model.stream(model.request("cat", num=3, image=make_noise_image(16, 16), strength=0.5)))
    assert row_counts == [1]


def test_edit_stays_inside_the_mask(model):
    image, mask = make_noise_image(32, 32), Image.new("L", (32, 32))
    mask.paste(255, (0, 16, 32, 32))
    half, full = (model.generate("cat", image=image, mask=mask, strength=x) for x in (0.5, 1))
    assert not find_changed_pixels(half[0], image)[:16].any()
    assert find_changed_pixels(half[0], image)[16:].mean() == pytest.approx(0.5, abs=0.02)
    assert full == model.generate("cat", image=image, mask=mask)
    assert model.trace("cat", image=image, mask=mask, strength=0.5)[-1].image == half[0]


@pytest.mark.slow
def test_edit_resamples_the_tokens_that_contradict_each_prompt(toy):
    image = Image.new("RGB", (16, 16), RED)
    image.paste(BLUE, (8, 0, 16, 16))
    prompts = [f"a {color} ball on a table" for color in ("red", "blue")]
    red, blue = toy.generate(prompts, image=image, strength=0.5)
    assert (
        not find_changed_pixels(red, image)[:, :8].any()
        and not find_changed_pixels(blue, image)[:, 8:].any()
    )
    assert classify_colors([red.crop((8, 0, 16, 16)), blue.crop((0, 0, 8, 16))]) == ["red", "blue"]


@pytest.mark.parametrize("margins", [(0, 0, 0, 0), (0, 0, 0, 9), (70, 0, 51, 0), (3, 4, 5, 6)])
def test_extend_adds_margins_and_preserves_the_original(model, margins):
    image, (left, top, right, bottom) = make_noise_image(23, 20), margins
    first, second = model.generate("cat", image=image, extend=margins, num=2)
    assert first.size == (left + 23 + right, top + 20 + bottom)
    assert first.crop((left, top, left + 23, top + 20)).tobytes() == image.tobytes()
    assert (first != second) == any(margins)
    assert model.trace("cat", image=image, extend=margins)[-1].image.size == first.size


@pytest.mark.slow
def test_extension_continues_the_image_without_text(toy):
    (wide,) = toy.generate(image=Image.new("RGB", (32, 32), BLUE), extend=(48, 0, 64, 0))
    assert (
        classify_colors([wide.crop((x, 0, x + 16, 32)) for x in range(0, 144, 16)]) == ["blue"] * 9
    )


@pytest.mark.parametrize("seed", range(8))
def test_windows_cover_the_canvas_and_overlap_by_half(seed):
    rng = np.random.default_rng(seed)
    hidden = np.ones((16, length := rng.integers(16, 90)), bool)
    hidden[:, (start := rng.integers(length - 4)) : start + 4] = False
    hidden = hidden.T if seed % 2 else hidden
    for i, window in enumerate(list_windows(hidden, (16, 16))):
        assert hidden[window].shape == (16, 16) and hidden[window].mean() <= (0.5 if i else 0.75)
        hidden[window] = False
    assert not hidden.any()


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"strength": 1.5}, "from 0 to 1"),
        ({"strength": float("nan")}, "from 0 to 1"),
        ({"strength": [0.5]}, "from 0 to 1"),
        ({"strength": True}, "cannot be True"),
        ({"extend": (1, 2, 3)}, "four integers"),
        ({"extend": 8}, "four integers"),
        ({"extend": (0, 0, -1, 0)}, "from 0 to"),
        ({"extend": (0, 0, 10**5, 0)}, "at most 64"),
        ({"extend": (10**6,) * 4}, "at most 256,000,000"),
        ({"extend": (1, 1, 1, 1), "strength": 0.5}, "extend cannot be combined with strength"),
        ({"strength": 0.5, "image": None}, "strength requires image"),
        ({}, "requires one of: mask, keep, strength, extend"),
        ({"guide": make_noise_image(8, 8), "image": None}, "takes no guide"),
    ],
)
def test_invalid_controls_raise_user_error(model, controls, message):
    with pytest.raises(ufc_jax.UserError, match=message):
        model.generate("cat", **{"image": make_noise_image(16, 16)} | controls)
