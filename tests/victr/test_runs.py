import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import ufc_jax
from tests.helpers import (
    NO_EVALS,
    encode_image,
    format_flags,
    make_noise_image,
    make_smoke_config,
    read_logged_values,
    write_coco_annotations,
    write_files,
)
from tests.victr.captions import ANNOTATIONS, PRIVATE_CAPTION, PRIVATE_WORDS, RIDER
from ufc_jax.data.annotations import AnnotatedImage, read_annotations
from ufc_jax.data.token_cache import TokenCache
from ufc_jax.main import main
from ufc_jax.ufc_bert.sequence import SCENE
from ufc_jax.victr import scene_cache


def train_victr(data, workdir, **settings):
    settings = {"data.path": data} | {f"victr.{key}": value for key, value in settings.items()}
    return main(["--config=victr", f"--workdir={workdir}", *format_flags(settings)])


def test_annotations_load_from_a_directory_a_zip_or_either_json_file(coco_directory, tmp_path):
    images = read_annotations(str(coco_directory))
    boxes = ("person", (4, 0, 6, 5)), ("horse", (2, 4, 8, 9))
    assert images["train2017/0.png"] == AnnotatedImage(tuple(RIDER[0]), boxes)
    zip_path = shutil.make_archive(tmp_path / "all", "zip", coco_directory)
    for path in (zip_path, *coco_directory.glob("annotations/*"), coco_directory / "annotations"):
        assert read_annotations(str(path)) == images


def test_other_splits_are_ignored_if_there_is_a_training_split(tmp_path):
    write_coco_annotations(tmp_path, [(["a cat"], [])], "val2017")
    assert [*read_annotations(str(tmp_path)).values()] == [AnnotatedImage(("a cat",))]
    write_coco_annotations(tmp_path, [(["a\n dog\0", "", None], [])])
    assert [*read_annotations(str(tmp_path)).values()] == [AnnotatedImage(("a dog",))]


@pytest.mark.parametrize("name", ["captions_train2017.json", "instances_train2017.json"])
def test_error_names_a_truncated_annotation_file(tmp_path, name):
    write_files(
        write_coco_annotations(tmp_path, ANNOTATIONS), {f"annotations/{name}": '{"images": ['}
    )
    with pytest.raises(ufc_jax.UserError, match=name):
        read_annotations(str(tmp_path))


def test_held_out_objects_are_classified_by_their_neighbors(victr_run):
    accuracy, majority = (
        read_logged_values(victr_run / "victr", f"held_out/basic {x}")[200]
        for x in ("accuracy", "majority")
    )
    assert accuracy == 1 and majority < 0.5
    assert (victr_run / "victr/samples/0000200.png").exists()


def test_a_run_embeds_new_captions(victr_run):
    objects = ufc_jax.load_victr(victr_run).objects(["two men ride a zebra", "a wombat", ""])
    assert objects.vectors.shape == (3, 16, 1200) and np.isfinite(objects.vectors).all()
    assert objects.present.sum(1).tolist() == [3, 1, 0]
    with pytest.raises(ufc_jax.UserError, match="load_victr"):
        ufc_jax.load(victr_run)


def test_changed_annotations_and_changed_graphs_are_rejected(victr_run, tmp_path, capsys):
    run = shutil.copytree(victr_run, tmp_path / "run")
    other_data = write_coco_annotations(tmp_path / "other", ANNOTATIONS[1:])
    assert train_victr(other_data, run, held_out=0.2) == 1
    assert "different data" in capsys.readouterr().err
    record = json.loads((run / "victr/graphs.json").read_text())
    record["basic"].popitem()
    (run / "victr/graphs.json").write_text(json.dumps(record))
    with pytest.raises(ufc_jax.UserError, match=r"graphs\.json"):
        ufc_jax.load_victr(run)


def test_export_contains_no_word_from_a_single_caption(victr_run, tmp_path, caplog):
    scene = ufc_jax.parse_scene(PRIVATE_CAPTION)
    assert all(word in str(scene) for word in PRIVATE_WORDS)
    ufc_jax.export(victr_run, export := tmp_path / "export")
    content = b"".join(path.read_bytes() for path in export.iterdir()).lower()
    assert b"truck" in content and not [word for word in PRIVATE_WORDS if word.encode() in content]
    assert ufc_jax.load_victr(export).fingerprint == ufc_jax.load_victr(victr_run).fingerprint
    assert "single caption" not in caplog.text


def test_export_redacts_rare_words_of_an_older_run(tmp_path, caplog):
    """The stored DM-GAN's graphs predate victr.min_caption_count."""
    with tarfile.open(Path(__file__).parents[1] / "stored/format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run, export = tmp_path / "dmgan/run", tmp_path / "redacted"
    # With this scene in the cache, one caption accounts for all four occurrences of "red".
    scene = ["ball"] * 4, [[index, "red"] for index in range(4)], []
    (run / "scenes/extra.json").write_text(json.dumps([scene]))
    ufc_jax.export(run, export)
    graphs = (export / "graphs.json").read_text()
    assert "red" not in graphs and "blue" in graphs
    original, redacted = ufc_jax.load(run).victr, ufc_jax.load(export).victr
    np.testing.assert_equal(redacted.tables, original.tables)
    assert redacted.word_ids["attribute"]["yellow"] == original.word_ids["attribute"]["yellow"]

    ufc_jax.export(tmp_path / "dmgan/export", tmp_path / "copy")
    assert "single captions in its VICTR graphs" in caplog.text
    shutil.rmtree(run / "scenes")
    with pytest.raises(ufc_jax.UserError, match=r"scenes/.*include_rare_words=True"):
        ufc_jax.export(run, tmp_path / "rejected")


def test_copied_graphs_are_redacted_by_their_source_run(victr_run, coco_directory, tmp_path):
    source = shutil.copytree(victr_run, tmp_path / "source")
    record = json.loads((path := source / "victr/graphs.json").read_text())
    path.write_text(json.dumps(record | {"min_caption_count": 1}))
    scene = ["zebra"] * 2, [], [[0, "near", 1]] * 9  # exceeds the degree of "zebra" in the graphs
    (source / "scenes/extra.json").write_text(json.dumps([scene]))
    settings = {"data.path": coco_directory, "victr.pretrained": source, "victr.review_every": 0}
    ufc_jax.train(ufc_jax.load_config("victr", format_flags(settings)), tmp_path / "copy")
    ufc_jax.export(tmp_path / "copy", tmp_path / "export")
    words = ufc_jax.load_victr(tmp_path / "export").word_ids["object"]
    assert "zebra" not in words and "giraffe" in words


def test_captions_are_parsed_once(tmp_path, monkeypatch):
    captions_by_image = [["two dogs", "一只猫"], [], ["two dogs"]]
    first = list(scene_cache.parse_with_cache(tmp_path, captions_by_image))
    assert first == [[dogs := ufc_jax.parse_scene("two dogs"), None], [], [dogs]]
    monkeypatch.setattr(scene_cache, "parse_scenes", None)
    assert list(scene_cache.parse_with_cache(tmp_path, captions_by_image)) == first


@pytest.mark.parametrize(
    ("captions", "message"),
    [
        (["一只猫", "两只狗"], "2 of 2 captions are not English"),
        (["a cat", "a dog"], "victr.min_caption_count=2"),
    ],
)
def test_captions_that_give_no_graph_are_rejected(tmp_path, capsys, captions, message):
    data = write_coco_annotations(tmp_path / "data", [(captions, [])])
    assert train_victr(data, tmp_path / "run") == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_ufc_bert_with_victr_is_self_contained_and_uses_the_scene(coco_directory, tmp_path, caplog):
    files = {f"train/{i}.png": encode_image(make_noise_image(16, 16, i)) for i in range(12)}
    captions = {f"train/{i}.txt": "a dog\na brown dog chasing a cat" for i in range(12)}
    data = write_files(tmp_path / "data", files | captions)
    annotations = shutil.copytree(coco_directory, tmp_path / "coco")
    settings = NO_EVALS | {
        "data.path": data,
        "victr.annotations": annotations,
        "victr.review_every": 0,
    }
    settings |= {"ufc_bert.victr": True, "text.richest_caption": True, "vqgan.steps": 2}
    ufc_jax.train(
        make_smoke_config(settings | {"ufc_bert.review_every": 40}), run := tmp_path / "run"
    )

    finetune_settings = {"vqgan.pretrained": run, "ufc_bert.init_from": run}
    finetune_settings |= {"ufc_bert.steps": 2, "autoregressive.enabled": False}
    with pytest.raises(ufc_jax.UserError, match=r"victr\.pretrained"):
        ufc_jax.train(make_smoke_config(settings | finetune_settings), tmp_path / "tuned")
    ufc_jax.train(
        make_smoke_config(settings | finetune_settings | {"victr.pretrained": run}),
        tmp_path / "tuned",
    )
    with pytest.raises(ufc_jax.UserError, match=r"ufc_bert\.victr=True"):
        ufc_jax.train(make_smoke_config(settings | {"ufc_bert.victr": False}), run)

    model, (tokens,) = ufc_jax.load(tmp_path / "tuned"), run.glob("tokens/*/train")
    cache = TokenCache(tokens, 8, model.reader.scene_length)
    batch = cache.make_batch_function(0, 8)(0, slice(None))
    expected = model.tokens(["a brown dog chasing a cat"], 8)
    np.testing.assert_array_equal(batch.text, expected.text)
    np.testing.assert_array_equal(batch.scene, expected.scene)

    for directory in (data, annotations, run / "scenes", run / "tokens"):
        shutil.rmtree(directory)
    for model in (ufc_jax.load(run), ufc_jax.load(run / "autoregressive")):
        assert model.victr.tables.objects[model.victr.word_ids["object"]["man"], 300:350].any()
        inputs = model.encode_prompts(model.request("a wombat riding a horse", num=8))
        blank = inputs.with_feature(SCENE, np.full_like(inputs.features[SCENE][0], -1))
        assert (model.sample_codes(inputs, None)[0] != model.sample_codes(blank, None)[0]).any()
    assert len(model.generate(["一只猫", "", "two dogs", "a horse"], num=2)) == 8
    assert "not English" in caplog.text
