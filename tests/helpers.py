import contextlib
import io
import json
import socket
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from ufc_jax import read_log
from ufc_jax.contracts.stage import Job
from ufc_jax.pipeline.configs import load_config
from ufc_jax.pipeline.stages import STAGES

RED, GREEN, BLUE, YELLOW = (220, 30, 30), (30, 180, 60), (40, 60, 220), (240, 220, 40)
COLORS = {"red": RED, "green": GREEN, "blue": BLUE, "yellow": YELLOW}
COMMAND = [sys.executable, "-m", "ufc_jax.main"]


NO_EVALS = {"vqgan.review_every": 0, "ufc_bert.review_every": 0}  # evaluations are slow to compile


# The device and kill tests share these settings, and therefore their compiled programs.
EXACT_RESUME = NO_EVALS | {"precision": "float32"}
EXACT_RESUME |= {"ufc_bert.negative_refresh": 2, "ufc_bert.network.dropout": 0.1}


# With these the smoke config learns the balls' colors.
TOY = {"vqgan.steps": 150, "vqgan.adversarial_weight": 0, "autoregressive.enabled": False}
TOY |= {"vqgan.network.encoder": "patches"}
TOY |= {"ufc_bert.steps": 600, "ufc_bert.batch_size": 32, "ufc_bert.negative_share": 0.5}
TOY |= {
    "ufc_bert.caption_noise": 0,
    "ufc_bert.checkpoint_every": 600,
    "vqgan.checkpoint_every": 150,
}


@contextlib.contextmanager
def enable_optimizations():
    """Compiles as for users: 2.5 times slower to compile, and about as much faster to run."""
    import jax

    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_two_host_environment():
    """Returns the environment in which launch/gpu_host.sh starts two processes."""
    return {"PROCESSES": "2", "PORT": str(find_free_port()), "PYTHON": sys.executable}


def format_flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def make_smoke_config(settings=None):
    return load_config("smoke", format_flags(settings or {}))


def make_tiny_gan_flags(name, data, **changes):
    """Returns the flags of the smallest GAN `name`, with four steps in each stage."""
    settings = {"data.path": data, "data.width": 16, "data.height": 32, "text.length": 8}
    # In a narrower DAMSM, the first layer norm has two channels and magnifies rounding errors.
    settings |= {"precision": "float32", "damsm.optimiser": "adamw", "damsm.network.width": 32}
    settings |= {"damsm.network.embedding": 8, "victr.steps": 2, "victr.review_every": 0}
    for stage in ("damsm", "stackgan_first", name):
        stage_settings = {"steps": 4, "batch_size": 8, "log_every": 1, "checkpoint_every": 2}
        settings |= {f"{stage}.{key}": value for key, value in stage_settings.items()}
    sizes = {"network.width": 4, "network.doublings": 1, "network.noise": 4, "network.condition": 4}
    sizes |= {"discriminator.width": 4, "discriminator.text_width": 4}
    settings |= {f"{name}.{key}": value for key, value in sizes.items()}
    return [f"--config={name}_small", *format_flags(settings | changes)]


# The same aspect ratio gives a model the same pixels, and another size keeps the splits disjoint.
BALL_SIZES = {"train": (12, 16), "validation": (24, 32)}


def write_ball_dataset(directory):
    """Writes a data set in which "a red ball on a table" is a solid red image."""
    files = {}
    for split, count in {"train": 4, "validation": 2}.items():
        for name, color in COLORS.items():
            image = encode_image(Image.new("RGB", BALL_SIZES[split], color))
            for index in range(count):
                files[f"{split}/{name}{index}.png"] = image
                files[f"{split}/{name}{index}.txt"] = f"a {name} ball on a table"
    return write_files(directory, files)


def make_ball_pairs():
    """Returns the ball data set as (image, caption) pairs by split."""
    train, validation = (
        [(Image.new("RGB", size, x), f"a {c} ball on a table") for c, x in COLORS.items()]
        for size in BALL_SIZES.values()
    )
    return {"train": train * 4, "validation": [row for row in validation for _ in range(4)]}


def classify_colors(images):
    """Returns the name of the color that is nearest to each image's mean."""
    mean_colors, palette = np.array(images).mean((1, 2)), np.array([*COLORS.values()])
    return [[*COLORS][i] for i in np.linalg.norm(mean_colors[:, None] - palette, axis=-1).argmin(1)]


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_solid_png(color):
    return encode_image(Image.new("RGB", (12, 16), COLORS[color]))


def make_noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def get_captions_by_color(dataset):
    """Returns each example's captions, keyed by its image's actual color."""
    names = {value: name for name, value in COLORS.items()}
    captions = {names[example.image.getpixel((0, 0))]: example.captions for example in dataset}
    assert len(captions) == len(dataset)
    return captions


def read_logged_values(stage, key):
    rows = read_log(stage.parent, stage.name)
    return {row["step"]: row[key] for row in rows if key in row}


def flip_random_bit(directory, seed=0):
    """Corrupts the largest file in `directory`, away from its header and footer."""
    path = max(filter(Path.is_file, directory.rglob("*")), key=lambda x: x.stat().st_size)
    content, rng = bytearray(path.read_bytes()), np.random.default_rng(seed)
    content[int(len(content) * rng.uniform(0.3, 0.7))] ^= 1 << rng.integers(8)
    path.write_bytes(content)


def make_untrained_stage(spec, config):
    """Returns the stage named `spec` of a job that has no workdir yet."""
    return Job(config, Path("untrained")).stage(STAGES[spec])


def write_coco_annotations(directory, images, part="train2017"):
    """Writes COCO's layout from each image's (captions, [(class, [x, y, width, height])])."""
    entries = [{"id": i, "file_name": f"{i}.png"} for i in range(len(images))]
    captions = [{"image_id": i, "caption": c} for i, (texts, _) in enumerate(images) for c in texts]
    boxes = [
        {"image_id": i, "category_id": name, "bbox": box, "segmentation": [[0, 0]]}
        for i, (_, objects) in enumerate(images)
        for name, box in objects
    ]
    classes = [{"id": box["category_id"], "name": box["category_id"]} for box in boxes]
    files = {
        f"annotations/captions_{part}.json": {"images": entries, "annotations": captions},
        f"annotations/instances_{part}.json": {"annotations": boxes, "categories": classes},
    }
    return write_files(directory, {name: json.dumps(content) for name, content in files.items()})
