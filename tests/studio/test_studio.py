"""Tests of the page in headless Chromium."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import ufc_jax
from tests.helpers import BLUE, NO_EVALS, RED, make_noise_image, make_smoke_config
from tests.studio.driver import StudioPage, expect, serve_studio
from ufc_jax.main import main

pytestmark = pytest.mark.slow

MASK_CANVAS = "#mask-editor canvas"
MARKUP = "<img src=x id=injected><b id=injected>"


def get_pixels(images):
    return [image.tobytes() for image in images]


def assert_command_reproduces(studio, results, output_directory):
    assert main([*shlex.split(studio.command)[3:], f"--out={output_directory}"]) == 0
    assert get_pixels(map(Image.open, sorted(output_directory.iterdir()))) == get_pixels(results)


def save_result(path, prompt="", seed="0", settings="{}"):
    metadata = PngInfo()
    for key, text in {"prompt": prompt, "seed": seed, "settings": settings}.items():
        metadata.add_itxt(key, text)
    path.parent.mkdir(exist_ok=True)
    make_noise_image(16, 16).save(path, pnginfo=metadata)


def test_history_restores_controls_after_a_restart(page, smoke, tmp_path):
    with serve_studio(smoke, output_directory := tmp_path / "images") as url:
        studio = StudioPage(page, url, output_directory)
        page.get_by_label("Guidance").fill("3")
        page.get_by_label("Steer away from").fill("rose")
        batches = [studio.generate("it's a 熊猫")]
        studio.click_button("Use as a reference")
        studio.drag_mouse("#reference-1 canvas", (0.25, 0.25), (0.75, 0.5))
        page.get_by_label("Guidance").fill("")
        batches.append(studio.generate("cat"))
        studio.click_button("Paint over it")
        studio.drag_mouse(MASK_CANVAS, (0.3, 0.3), (0.7, 0.6))
        page.get_by_label("Seed").fill("5")
        page.get_by_label("Add right").fill("8")
        batches.append(studio.generate("dog"))
        assert_command_reproduces(studio, batches[-1], tmp_path / "reproduced")
    with serve_studio(smoke, output_directory) as url:
        studio, history = StudioPage(page, url, output_directory), page.locator("#history button")
        expect(history).to_have_count(12)
        for index in (2, 0, 1):
            history.nth(-1 - 4 * index + history.count()).click()
            studio.click_button("Bring back its controls")
            assert get_pixels(studio.generate()) == get_pixels(batches[index])


def test_undo_reverts_strokes_and_images_and_the_request_matches_the_canvas(studio):
    for color in (RED, BLUE):
        studio.upload_file("#mask-editor", Image.new("RGB", (32, 32), color))
        studio.drag_mouse(MASK_CANVAS, (0.2, 0.5), (0.4, 0.5))
    painted = studio.get_canvas_color(MASK_CANVAS, 0.3, 0.5)
    assert BLUE[2] > painted[2] > 100 and painted[0] > 100  # the image shows through the brush
    studio.generate()
    studio.click_button("Paint over it")
    expect(studio.page.get_by_label("Add left")).to_have_value("0")
    studio.page.locator("#generate").click()
    studio.assert_message("or remove the image")  # the old strokes are gone
    for undo_count, color in ((1, BLUE), (2, RED)):
        for _ in range(undo_count):
            studio.click_button("Undo", "#mask-editor")
        assert studio.get_canvas_color(MASK_CANVAS, 0.7, 0.3) == color
        result = studio.generate()[0]
        assert studio.read_control(result, "image").getpixel((0, 0)) == color
        mask = np.asarray(studio.read_control(result, "mask"))
        assert mask[16, 8] and not mask[:, 18:].any() and not mask[:10].any()
    studio.click_button("Undo", "#mask-editor")
    expect(studio.page.locator("#mask-editor").get_by_role("button", name="Undo")).to_be_disabled()
    assert studio.get_canvas_color(MASK_CANVAS, 0.3, 0.5) == RED
    studio.click_button("Remove the image")
    assert not studio.read_control(studio.generate()[0], "image")


def test_keep_mode_preserves_painted_pixels_and_download_is_the_saved_file(studio):
    studio.upload_file("#mask-editor", source_image := make_noise_image(1500, 1500))
    studio.page.get_by_label("Paint what to").select_option("keep")
    studio.drag_mouse(MASK_CANVAS, (0.4, 0.5), (0.6, 0.5))
    result = studio.generate("cat")[1]
    is_unchanged = (np.asarray(result) == np.asarray(source_image)).all(-1)
    assert is_unchanged[700:800, 600:900].all() and is_unchanged.mean() < 0.1
    studio.page.locator("#results button").nth(1).click()
    with studio.page.expect_download() as download:
        studio.page.get_by_role("link", name="Download").click()
    name = download.value.suggested_filename
    assert (
        name == "0001-cat.png"
        and download.value.path().read_bytes() == (studio.output_directory / name).read_bytes()
    )


def test_rapid_clicks_run_in_order_and_crop_boxes_are_clamped(studio):
    page = studio.page
    example = page.locator("#examples button").nth(2).text_content()
    first = studio.wait_for_results(
        lambda: studio.click_without_delay("#examples button >> nth=2", "#generate")
    )
    assert first[0].text["prompt"] == example
    clicks = "#results button >> nth=3", "text=Use as a reference", "#generate"
    (reference,) = studio.read_control(
        studio.wait_for_results(lambda: studio.click_without_delay(*clicks))[0], "references"
    )
    assert reference.tobytes() == first[3].tobytes()

    studio.upload_file("#reference-1", make_noise_image(60, 40))
    studio.generate()  # waits for the upload
    for corner in [
        studio.locate_point("#reference-1 canvas", *x) for x in ((0.75, 0.2), (0.25, 0.8))
    ]:
        page.mouse.click(*corner)
    assert studio.read_control(studio.generate()[0], "references")[0][1] == [15, 8, 45, 32]
    studio.drag_mouse("#reference-1 canvas", (0.5, 0.5), (1.3, 1.3))
    assert studio.read_control(studio.generate()[0], "references")[0][1] == [30, 20, 60, 40]


def test_guidance_persists_and_a_truncated_negative_prompt_warns(studio):
    page = studio.page
    page.get_by_label("Guidance").fill("2.5")
    page.get_by_label("Sampler").click()
    page.keyboard.press("Escape")
    page.get_by_label("Steer away from").fill("rose " * 20)
    assert studio.read_control(studio.generate("cat")[0], "sampler")["guidance"] == 2.5
    studio.assert_message("cut to the model's 8 tokens: 'rose")
    expect(page.locator("#iterations figure")).to_have_count(4)
    expect(page.locator("#iterations figure").first).to_contain_text(
        re.compile("relevance.*fidelity", re.S)
    )
    page.get_by_label("Sampler").select_option("pnag")
    expect(page.get_by_label("Guidance")).to_have_value("2.5")


def test_open_page_survives_a_restart_with_another_output_directory(page, smoke, tmp_path):
    with serve_studio(smoke, tmp_path / "before") as url:
        studio, port = StudioPage(page, url, tmp_path / "after"), int(url.rpartition(":")[2])
        studio.upload_file("#mask-editor", source_image := make_noise_image(32, 32))
        studio.drag_mouse(MASK_CANVAS, (0.3, 0.3), (0.7, 0.3))
    page.locator("#generate").click()
    studio.assert_message("is not responding")
    with serve_studio(smoke, studio.output_directory, port):
        assert (
            studio.read_control(studio.generate()[0], "image").tobytes() == source_image.tobytes()
        )
    with serve_studio(smoke / "autoregressive", studio.output_directory, port):
        page.locator("#generate").click()
        studio.assert_message("another model")


def test_strength_slider_and_edge_handles(studio):
    studio.upload_file("#mask-editor", source_image := make_noise_image(40, 40))
    studio.page.get_by_label("Strength").fill("0.25")
    edited = studio.generate()[0]
    assert studio.read_control(edited, "strength") == 0.25
    assert (np.asarray(edited) != np.asarray(source_image)).any(-1).mean() == pytest.approx(
        0.25, abs=0.01
    )
    studio.page.get_by_label("Strength").fill("1")
    canvas_box, mouse = studio.page.locator(MASK_CANVAS).bounding_box(), studio.page.mouse
    mouse.move(*(start := studio.locate_point(".edge-handle.left", 0.5, 0.5)))
    mouse.down()
    mouse.move(
        start[0] - 0.78 * canvas_box["width"] / 4, start[1], steps=3
    )  # a quarter of the image
    mouse.up()
    extended = studio.generate()[0]
    assert (
        extended.size == (50, 40)
        and extended.crop((10, 0, 50, 40)).tobytes() == source_image.tobytes()
    )


def test_sketch_editor_and_checkpoint_selection_during_training(page, smoke, tmp_path):
    settings = NO_EVALS | {"data.guide": "sketch", "vqgan.pretrained": smoke}
    settings |= {"ufc_bert.fidelity_weight": 0, "autoregressive.enabled": False}

    def train(steps):
        return ufc_jax.train(
            make_smoke_config(settings | {"ufc_bert.steps": steps}), tmp_path / "run"
        )

    early_model = train(10)
    with serve_studio(tmp_path / "run", output_directory := tmp_path / "images") as url:
        studio = StudioPage(page, url, output_directory)
        assert not studio.read_control((unguided := studio.generate("cat"))[0], "guide")
        studio.drag_mouse(".sketch canvas", (0.2, 0.25), (0.8, 0.25))
        studio.drag_mouse(".sketch canvas", (0.5, 0.6), (0.5, 0.9))
        studio.click_button("Undo", "#panel-guide")
        guided = studio.generate()
        rows, columns = np.nonzero(
            np.asarray(studio.read_control(guided[0], "guide"))[..., 0] < 128
        )
        extent = np.array([rows.min(), rows.max(), columns.min(), columns.max()]) / 512
        assert extent == pytest.approx([0.25, 0.25, 0.2, 0.8], abs=0.02)
        assert_command_reproduces(studio, guided, tmp_path / "reproduced")
        studio.click_button("Clear")

        late_model = train(20)
        assert (
            get_pixels(studio.generate())
            == get_pixels(late_model.generate("cat", num=4))
            != get_pixels(unguided)
        )
        page.get_by_label("Checkpoint").focus()
        expect(page.locator("#checkpoint option[value='20']")).to_be_attached()
        page.get_by_label("Checkpoint").select_option("10")
        assert get_pixels(studio.generate()) == get_pixels(early_model.generate("cat", num=4))
        assert "--step=10" in studio.command


def test_markup_in_prompts_file_names_and_metadata_is_not_rendered(page, smoke, tmp_path):
    output_directory, invalid_settings = (
        tmp_path / "images",
        {"model": MARKUP, MARKUP: 1, "image": "../run.json", "sampler": {}},
    )
    save_result(
        output_directory / f"0000-{MARKUP}#?.png",
        MARKUP,
        MARKUP,
        json.dumps(invalid_settings | {"num": [], "step": MARKUP}),
    )
    with serve_studio(smoke, output_directory) as url:
        studio = StudioPage(page, url, output_directory)
        expect(page.locator("#summary")).to_contain_text(f"“{MARKUP}” · 0000-{MARKUP}#?.png")
        expect(page.locator("#results img")).to_have_js_property("naturalWidth", 16)
        studio.click_button("Bring back its controls")
        studio.assert_message(f"was generated by {MARKUP}")
        studio.assert_message("Cannot restore image")
        for panel in ("#reference-1", "#mask-editor"):
            studio.upload_file(panel, b"not an image", f"{panel}{MARKUP}.png")
            studio.assert_message(f"{panel}{MARKUP}.png is not an image")
        assert not page.locator("#injected").count()
        assert studio.generate()[0].text["prompt"] == MARKUP and MARKUP in studio.command
        studio.assert_message("A prompt was cut")
        assert not page.locator("#injected").count()


def test_history_is_paginated_and_the_page_fits_a_phone(page, smoke, tmp_path):
    for number in (*range(9_930, 10_000), 10_000):
        save_result(tmp_path / f"{number}-a.png", f"number {number}")
    page.set_viewport_size({"width": 390, "height": 750})
    with serve_studio(smoke, tmp_path) as url:
        studio, history = StudioPage(page, url, tmp_path), page.locator("#history button")
        expect(history).to_have_count(60)
        studio.click_button("Show older")
        expect(history).to_have_count(71)
        titles = history.evaluate_all("all => all.map(x => x.title)")
        assert titles == [f"number {number}" for number in range(10_000, 9_929, -1)]
        expect(page.locator("#text")).to_be_in_viewport()
        studio.generate()
        for selector in (
            "#text",
            "#generate",
            "#results button >> nth=0",
            "#results button >> nth=3",
        ):
            expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_gan_with_victr_offers_only_text_and_shows_its_scene_graph(page, gan_run, tmp_path):
    with serve_studio(gan_run, tmp_path) as url:
        studio = StudioPage(page, url, tmp_path)
        expect(page.locator("#text")).to_have_value(re.compile("ball on a table"))
        studio.generate()
        expect(page.locator("#illustration")).to_be_visible()
        expect(page.locator("#iterations img")).to_have_count(3)
        assert not page.get_by_text(re.compile("[Rr]eference|Sampler|Paint|sketch")).count()


def test_autoregressive_model_offers_only_its_controls(page, smoke, tmp_path):
    with serve_studio(smoke / "autoregressive", tmp_path) as url:
        studio = StudioPage(page, url, tmp_path)
        assert len(studio.generate("cat")) == 4
        studio.click_button("Paint over it")
        studio.drag_mouse(MASK_CANVAS, (0.5, 0.3), (0.6, 0.3))
        assert not page.get_by_text(re.compile("Sampler|Strength|Add left")).count()
        page.locator("#generate").click()
        studio.assert_message("raster order")


def test_export_has_example_prompts_and_no_checkpoints(page, smoke, model, tmp_path):
    ufc_jax.export(shutil.copytree(smoke, tmp_path / "run"), tmp_path / "export")
    with serve_studio(tmp_path / "export", output_directory := tmp_path / "images") as url:
        studio = StudioPage(page, url, output_directory)
        assert (
            page.locator("#examples button").count()
            and not page.locator("#checkpoint").is_visible()
        )
        assert get_pixels(studio.generate("cat")) == get_pixels(model.generate("cat", num=4))
