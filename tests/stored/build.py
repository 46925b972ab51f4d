"""Archives tiny runs and exports in the current format: python -m tests.stored.build"""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import ufc_jax
from tests.helpers import NO_EVALS, format_flags, make_tiny_gan_flags, write_ball_dataset
from ufc_jax.pipeline.configs import load_config
from ufc_jax.storage.migrations import FORMAT_VERSION

PROMPT = "two red balls on a table"


def generate_reference_output(path):
    """Returns UFC-BERT's codes, or a GAN's pixels."""
    model = ufc_jax.load(path)
    if not model.controls:
        return np.int64(model.generate(PROMPT, seed=1))
    return model.sample_codes(model.encode_prompts(model.request(PROMPT, seed=1)))[0]


def make_configs():
    settings = NO_EVALS | {"data.path": "data", "precision": "float32"}
    settings |= {"vqgan.steps": 10, "ufc_bert.steps": 10, "autoregressive.enabled": False}
    settings |= {"ufc_bert.network.width": 8, "vqgan.network.latent_width": 8}
    gan_flags = make_tiny_gan_flags(
        "dmgan", "data", **{"dmgan.victr": True, "dmgan.review_every": 0}
    )[1:]
    gan_flags += format_flags(
        {"damsm.network.width": 8, "damsm.checkpoint_every": 4, "dmgan.checkpoint_every": 4}
    )
    return load_config("smoke", format_flags(settings)), load_config("dmgan_small", gan_flags)


def clear_metadata(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive_path = Path(__file__).with_name(f"format_{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_ball_dataset(Path("data"))
        for config in make_configs():
            ufc_jax.train(config, run := Path(config.generator, "run"))
            ufc_jax.export(run, run.with_name("export"))
            run.with_name("made.json").write_text(
                json.dumps(generate_reference_output(run).tolist())
            )
            record = run / "run.json"
            record.write_text(record.read_text().replace(f"{Path.cwd()}/", ""))
            shutil.rmtree(run / "data")  # the index is keyed by modification times
        with tarfile.open(archive_path, "x:xz") as tar:
            tar.add(".", filter=clear_metadata)
