import json
import os
import re
import subprocess

import numpy as np
import pytest
from PIL import Image

import ufc_jax
from tests.helpers import COMMAND, make_noise_image, make_solid_png, write_files
from ufc_jax import Sampler
from ufc_jax.main import COMMANDS, main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_noise_image(40, 30).save("image@2x.png")
    Image.new("L", (10, 10), 255).save("small.png")


GENERATE = "generate --model=RUN --out=out"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--config=nothing.py", "nothing.py does not exist"),
        ("--config=.", "is a directory"),
        ("--config=m2c", "Set data.path"),
        ("--config=configs/celeba.py", "quickstart"),
        ("--config=smoke --config.data.path=missing", "missing does not exist"),
        (
            "--config=smoke --config.vqgan.step=3",
            "Unknown config key vqgan.step. Did you mean vqgan.steps?",
        ),
        ("--config=smoke --config.vqgan.steps=many", "vqgan.steps takes a value like 40"),
        ("--config=smoke --config.vqgan.steps=0", "vqgan.steps must be above 0"),
        ("--config=smoke --config.data.fit=squash", "data.fit must be one of"),
        ("--config=smoke --config.data.width=18", "multiples of 4"),
        ("--config=smoke --config.ufc_bert.accumulate=3", "batch_size is 8"),
        ("--config=smoke --steps=3", "no flag --steps"),
        ("--config=smoke --config.ufc_bert.remat=maybe", "remat takes a value like True"),
        ("plan --config=m2c --devices=8xv100", "named like 8xh100"),
        ("plan --config=m2c --stage=attngan", "trains vqgan, ufc_bert, and no attngan"),
        ("generate --model=. --out=out", "holds no run"),
        ("generate --model=RUN", "--out"),
        (f"{GENERATE} --reference=missing.png", "missing.png does not exist"),
        (f"{GENERATE} --prompts=missing.txt", "missing.txt does not exist"),
        (f"{GENERATE} --reference=image@2x.png@0,0,50,9", "outside its image, which is 40x30"),
        (f"{GENERATE} --image=image@2x.png --keep=5,5,5,9", "is empty"),
        (
            f"{GENERATE} --image=image@2x.png --mask=small.png",
            "mask is 10x10, but the image is 40x30",
        ),
        (f"{GENERATE} --image=image@2x.png", "image requires one of: mask, keep"),
        (f"{GENERATE} --guidance=nan", "guidance must be a number"),
        ("--config=dmgan_small --config.data.path=. --config.data.width=40", "multiples of 16"),
        ("--config=attngan_small --config.data.path=. --config.attngan.batch_size=1", "from 2 up"),
        ("--config=stackgan_small --config.data.path=. --config.stackgan_first.victr=1", "Stage I"),
        ("export --model=RUN --out=.", "not an empty directory"),
        (f"{GENERATE} --sampler=slow", "no sampler 'slow'"),
        (f"{GENERATE} --sampler=pnag:candidates=0", "candidates must be"),
    ],
)
def test_invalid_command_prints_a_short_error(command, cause, smoke, capsys):
    assert main(command.replace("RUN", str(smoke)).split()) == 1
    message = capsys.readouterr().err.partition("error: ")[2]
    assert cause in message
    assert len(message.splitlines()) <= 2


def test_unknown_key_in_a_config_file_is_named(tmp_path, capsys):
    source = (
        "from ufc_jax.config import small\ndef get_config():\n  c = small()\n  c.vqgan.stepz = 1"
    )
    write_files(tmp_path, {"user_config.py": source})
    assert main(["--config=user_config.py"]) == 1
    assert "stepz" in capsys.readouterr().err


def test_generate_preserves_the_keep_box_and_overwrites_nothing(smoke, tmp_path):
    controls = [
        "--text=../A cat!",
        "--reference=image@2x.png",
        "--image=image@2x.png",
        "--keep=0,0,40,10",
    ]
    for _ in range(2):
        assert main(["generate", f"--model={smoke}", "--out=out", *controls]) == 0
    paths = sorted((tmp_path / "out").iterdir())
    assert [path.name for path in paths] == ["0000-a-cat.png", "0001-a-cat.png"]
    np.testing.assert_array_equal(
        np.asarray(Image.open(paths[0]))[:10], np.asarray(make_noise_image(40, 30))[:10]
    )


def test_png_metadata_reproduces_the_image(smoke, model, tmp_path):
    flags = ["--text=<b>熊猫</b>", "--seed=7", "--num=2", "--guidance=2", f"--out={tmp_path}/out"]
    reference = f"--reference={tmp_path}/image@2x.png@0,0,9,9"
    assert main(["generate", f"--model={smoke}", *flags, reference]) == 0
    image = Image.open(max((tmp_path / "out").iterdir()))
    metadata, settings = image.text, json.loads(image.text["settings"])
    assert str(tmp_path) not in str(metadata)
    reproduced = model.generate(
        metadata["prompt"],
        [tuple(x) for x in settings["references"]],
        num=settings["place"] + 1,
        seed=int(metadata["seed"]),
        sampler=Sampler(**settings["sampler"]),
    )
    assert (metadata["prompt"], settings["sampler"]["guidance"]) == ("<b>熊猫</b>", 2)
    assert reproduced[-1].tobytes() == image.tobytes()


def test_generate_reads_a_prompt_file(smoke, tmp_path):
    write_files(tmp_path, {"prompts.txt": "cat\r\n\r\n熊猫\r\n".encode("utf-8-sig")})
    assert (
        main(["generate", f"--model={smoke}", "--out=out", "--prompts=prompts.txt", "--num=4"]) == 0
    )
    assert [p.stem[5:] for p in sorted((tmp_path / "out").iterdir())] == ["cat"] * 4 + ["熊猫"] * 4


def test_inspect_reports_counts_sizes_and_problems(tmp_path, capsys):
    files = {
        "a.png": make_solid_png("red"),
        "a.txt": "red " * 60,
        "b.png": make_solid_png("blue"),
        "c.png": b"?",
    }
    files |= {"b.txt": "", "c.txt": "cut", "README.md": "Notes"}
    assert main(["inspect", f"--data={write_files(tmp_path / 'data', files)}"]) == 0
    report = capsys.readouterr().out
    for expected in (
        "caption files",
        "examples  2",
        "1 documents: README.md",
        "12 to 12",
        "1 cut at 50",
        "c.png is not an image",
    ):
        assert expected in report
    assert (220, 30, 30) in {color for _, color in Image.open("inspect.png").getcolors(10**6)}


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--version", f"ufc-jax {ufc_jax.__version__}"), *(("--help", x) for x in COMMANDS)],
)
def test_version_and_help_skip_the_compilation_cache(flag, expected, monkeypatch, capsys):
    monkeypatch.setattr("ufc_jax.main.keep_compiled_programs", pytest.fail)
    with pytest.raises(SystemExit, match="0"):
        main([flag])
    assert expected in capsys.readouterr().out


@pytest.mark.slow
def test_second_command_reuses_the_compilation_cache_silently(smoke, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]

    def generate_and_list_cache():
        command = [*COMMAND, "generate", f"--model={smoke}", "--out=out"]
        result = subprocess.run(
            command, env=environment, check=True, capture_output=True, text=True
        )
        assert not result.stderr
        return {p: p.stat().st_mtime_ns for p in tmp_path.glob("ufc_jax/compiled/*-cache")}

    first = generate_and_list_cache()
    assert first and generate_and_list_cache() == first


TRAIN, EVALUATE = "--config=smoke --workdir=run", "evaluate --model=RUN"
PATH_FLAGS = {
    TRAIN: "--config --workdir --import --config.data.path --config.vqgan.pretrained",
    f"{TRAIN} --config.vqgan.pretrained=RUN": "--config.ufc_bert.init_from",
    f"{TRAIN} --config.vqgan.perceptual_weight=1": "--config.vqgan.vgg",
    GENERATE: "--model --out --prompts --reference --step",
    f"{GENERATE} --keep=0,0,4,4": "--image",
    f"{GENERATE} --image=small.png": "--mask",
    "export --model=RUN --out=out": "--model --out",
    "inspect --data=builtin://emoji": "--data --out --config",
    EVALUATE: "--model --data --damsm --out",
    "serve --model=RUN": "--model --out",
    "score images images": "--inception --out",
    "parse cat": "--out",
    "plan": "--config",
}


@pytest.mark.parametrize(
    ("command", "flag"), [(k, flag) for k, flags in PATH_FLAGS.items() for flag in flags.split()]
)
def test_invalid_path_flag_prints_no_traceback(command, flag, smoke, tmp_path, capsys):
    """The message must name the path, or an earlier error could have hidden it."""
    write_files(tmp_path, {"a/garbage.safetensors": bytes(range(256))})
    write_files(
        tmp_path, {f"images/{color}.png": make_solid_png(color) for color in ("red", "blue")}
    )
    paths = [
        "a/garbage.safetensors",
        "a/garbage.safetensors/b.png",
        "/proc/cannot/be/b.png",
        "x" * 300,
    ]
    is_output_path = flag in ("--out", "--workdir")
    for path in paths if is_output_path else [*paths, "~nobody-at-all/missing"]:
        assert main([*command.replace("RUN", str(smoke)).split(), f"{flag}={path}"]) == 1
        message = capsys.readouterr().err.partition("error: ")[2]
        assert re.search("garbage|/proc/cannot|xxx|nobody-at-all", message), message


def test_invalid_path_in_python_raises_user_error(smoke):
    for call in (
        lambda path: ufc_jax.train(ufc_jax.load_config("smoke"), path),
        lambda path: ufc_jax.export(smoke, path),
        lambda path: ufc_jax.read_log(path, "vqgan"),
        *(ufc_jax.load, ufc_jax.load_config, ufc_jax.load_vqgan, ufc_jax.read_dataset),
    ):
        for path in ("", "small.png/under", "/proc/cannot/be/made", "x" * 300):
            with pytest.raises(ufc_jax.UserError):
                call(path)
