"""A run preprocesses its inputs as it did in training."""

import json

import numpy as np
from PIL import Image

import ufc_jax
from tests.helpers import encode_image, make_smoke_config
from ufc_jax.contracts.stage import Job
from ufc_jax.data.images import GuideEncoding, open_image
from ufc_jax.pipeline.history import restore_reader_version
from ufc_jax.studio.output_directory import OutputDirectory
from ufc_jax.ufc_bert.controls.guide import Guide
from ufc_jax.ufc_bert.hook_types import Generation


def test_run_without_a_reader_version_keeps_version_1(smoke_copy):
    def restore_version(workdir):
        restore_reader_version(job := Job(make_smoke_config(), workdir))
        return job.config.data.reader_version

    assert restore_version(smoke_copy) == restore_version(smoke_copy / "new") == 2
    record = json.loads((path := smoke_copy / "run.json").read_text())
    del record["config"]["data"]["reader_version"]
    path.write_text(json.dumps(record))
    assert restore_version(smoke_copy) == ufc_jax.load(smoke_copy).config.data.reader_version == 1


def test_model_scales_a_guide_by_its_stored_encoding(smoke_copy):
    record = json.loads((path := smoke_copy / "ufc_bert/stage.json").read_text())
    path.write_text(json.dumps(record | {"guide_encoding": [5000, False]}))
    model = ufc_jax.load(smoke_copy)
    depth = np.full((16, 16), 1000, np.uint16)
    assert (Guide.load_value(depth, Generation(model, (16, 16), "crop")) == 51).all()


def test_studio_preserves_the_values_of_a_16_bit_guide(tmp_path):
    (tmp_path / "inputs").mkdir()
    path = OutputDirectory(tmp_path).save_input(
        encode_image(Image.fromarray(np.full((4, 4), 1000, np.uint16)))
    )
    assert open_image(path, encoding=GuideEncoding(white=5000)).getpixel((0, 0)) == (51, 51, 51)
