import pytest

from tests.helpers import format_flags, write_coco_annotations
from tests.victr.captions import ANNOTATIONS
from ufc_jax.main import main


@pytest.fixture(scope="session")
def coco_directory(build_once):
    return build_once("coco", lambda directory: write_coco_annotations(directory, ANNOTATIONS))


@pytest.fixture(scope="session")
def victr_run(build_once, coco_directory):
    """A finished run of the victr config. Tests that modify it must copy it."""

    def train_victr(workdir):
        settings = format_flags({"data.path": coco_directory, "victr.held_out": 0.2})
        assert main(["--config=victr", f"--workdir={workdir}", *settings]) == 0
        return workdir

    return build_once("victr", train_victr)
