import contextlib
import csv
import io
import json
import random

import pytest
from PIL import Image

from tests.helpers import make_noise_image
from ufc_jax import UserError
from ufc_jax.commands.prompts import read_prompts
from ufc_jax.main import main
from ufc_jax.ufc_bert.model import UfcBertModel

CONTROLS = UfcBertModel.offers(None)
CSV = """\
Prompt,Image,Strength,Extend,Reference 1,Reference 2,Seed
"cat, asleep",in/a.png,0.5,,,,
熊猫,in/a.png,,"0,0,8,0",in/a.png,"in/a.png@0,0,8,8",7
rose,,,,,,
rocket,,,,,,
"""
ROWS = [
    {"text": "cat, asleep", "image": "in/a.png", "strength": 0.5},
    {"text": "熊猫", "image": "in/a.png", "extend": [0, 0, 8, 0], "seed": 7}
    | {"references": ["in/a.png", "in/a.png@0,0,8,8"]},
    {"text": "rose", "image": None},
    {"text": "rocket"},
]
FILES = {
    "plain.csv": CSV.encode(),
    "excel.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.csv": CSV.encode("utf-16"),
    "german.csv": (
        "text;image;strength;extend;reference;reference;seed\ncat, asleep;in/a.png;0,5\n"
        "熊猫;in/a.png;;0,0,8,0;in/a.png;in/a.png@0,0,8,8;7\n\nrose\nrocket\n;;;\n"
    ).encode(),
    "titled.csv": f"Prompts,,,\n\n{CSV}".encode(),
    "pandas.csv": CSV.replace(",7", ",7.0").encode(),
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
}


@pytest.fixture
def image_path(tmp_path):
    (tmp_path / "in").mkdir()
    make_noise_image(16, 16).save(path := tmp_path / "in/a.png")
    return path


@pytest.mark.parametrize("name", FILES)
def test_table_is_read_identically_in_every_format(name, tmp_path, image_path):
    (tmp_path / name).write_bytes(FILES[name])
    extend_row = {
        "extend": "0,0,8,0",
        "references": [image_path, (image_path, (0, 0, 8, 8))],
        "seed": 7,
    }
    assert [batch[1:] for batch in read_prompts(tmp_path / name, CONTROLS)] == [
        (["cat, asleep"], {"image": image_path, "strength": "0.5"}),
        (["熊猫"], {"image": image_path} | extend_row),
        (["rose", "rocket"], {}),
    ]


def test_headerless_csv_has_one_prompt_per_line(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("cat, asleep\nrose\n")
    assert read_prompts(tmp_path / "a.csv", CONTROLS)[0].texts == ["cat, asleep", "rose"]
    assert "'cat, asleep' is read as a prompt" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        'My prompts\n\nPrompt\n"cat, asleep"\nrose',
        'sep=,\ntext\n"cat, asleep"\nrose',
        '```csv\ntext\n"cat, asleep"\nrose\n```',
        "sep=;\ncat, asleep\nrose",
        '"cat, asleep",,\nrose,,\n,,',
        'image_id,caption\n1,"cat, asleep"\n2,rose',
        'id,description\n1,"cat, asleep"\n2,rose',
    ],
)
def test_csv_yields_cells_and_never_raw_lines(content, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    assert [batch[1:] for batch in read_prompts(tmp_path / "a.csv", CONTROLS)] == [
        (["cat, asleep", "rose"], {})
    ]


def test_control_alias_names_a_column(tmp_path):
    (tmp_path / "a.csv").write_text("Prompt,Negative prompt\ncat,dog")
    assert read_prompts(tmp_path / "a.csv", CONTROLS)[0].arguments == {"negative": "dog"}


def test_prompts_that_only_resemble_a_total_row_are_read(tmp_path):
    (tmp_path / "a.csv").write_text("text\ntotal\ntotal eclipse")
    assert read_prompts(tmp_path / "a.csv", CONTROLS)[0].texts == ["total", "total eclipse"]


@pytest.mark.timeout(120)
@pytest.mark.usefixtures("memory_cap")
def test_random_tables_are_read_exactly_and_corruption_is_a_user_error(tmp_path):
    words = ["cat", "a, b", "c;d", '5" nail', "熊猫", "x|y", "text", "0501"]
    path = tmp_path / "a.csv"
    for seed in range(300):
        rng = random.Random(seed)
        texts = [" ".join(rng.choices(words, k=2)) for _ in range(rng.randint(1, 5))]
        names = rng.sample(["Prompt", "seed", "notes"], 3)[: rng.randint(1, 3)]
        names += ["Prompt"] * ("Prompt" not in names)
        separator, file = rng.choice(",;\t"), io.StringIO()
        file.write(rng.choice(["", "Spring list\n\n", f"sep={separator}\n"]))
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(file, names, "7", delimiter=separator, quoting=quoting)
        writer.writeheader()
        writer.writerows({"Prompt": text} for text in texts)
        path.write_text(file.getvalue(), rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        try:
            batches = read_prompts(path, CONTROLS)
        except UserError as error:  # a single column does not reveal its separator
            assert len(names) == 1 and " line " in str(error), seed
        else:
            assert [text for batch in batches for text in batch.texts] == texts, seed
            assert all(x.arguments == ({"seed": 7} if "seed" in names else {}) for x in batches)
        corrupted = [*file.getvalue()]
        corrupted[rng.randrange(len(corrupted))] = rng.choice('"\0\n,;\t')
        path.write_text("".join(corrupted))
        with contextlib.suppress(UserError):
            read_prompts(path, CONTROLS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,strenght\ncat,1", "Did you mean strength"),
        ("words,seed\ncat,1", "column text"),
        ("text,seed\ncat,1\ndog,x", "line 3: seed cannot be 'x'"),
        ("text,image\ncat,gone.png", "line 2: .*gone.png does not exist"),
        ("text,seed\ncat, asleep,1", "line 2 has more cells"),
        ("Motiv;Anzahl\ncat;1", "several columns"),
        ("My list\nidea,count\ncat,1\ndog,2", "several columns"),
        ("text,image\ncat,~gone.png", "~gone.png does not exist"),
        ("shoes\nred shirt --n blue", "line 2 has the option --n"),
        ("Prompt text\ncat", "unknown header 'Prompt text'"),
        ("提示词\nred shirt\nblack shoes", "unknown header '提示词'"),
        ("Motiv\ncat\nred shirt", "unknown header 'Motiv'"),
        ("product_name\ncat\nrose", "unknown header 'product_name'"),
        ("text,num\ncat,2\ndog,3\nTotal,5", "line 4 seems to be a spreadsheet's total row"),
        ("id,text,num\n1,cat,2\nGrand Total,,2\n,,", "line 3 .* total row, 'Grand Total'"),
        ("text\ncat\nTotal: 1", "total row"),
        ("text,seed\n", "has no prompts"),
    ],
)
def test_invalid_table_error_names_the_cause(content, cause, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_prompts(tmp_path / "a.csv", CONTROLS)


def test_rows_match_python_calls_and_are_validated_before_generation(
    model, tmp_path, image_path, capsys
):
    def run_generate(rows):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        arguments = (
            f"--model={model.run.path}",
            f"--prompts={tmp_path}/a.jsonl",
            f"--out={tmp_path}/out",
        )
        return main(["generate", *arguments, "--seed=3"])

    assert run_generate([*ROWS, {"text": "dog", "strength": 0.5}]) != 0
    assert (
        "line 5: strength requires image" in capsys.readouterr().err
        and not (tmp_path / "out").exists()
    )
    for row, cause in [
        ({"image": "in/a.png", "mask": "in/a.png"}, "The mask is a photo"),
        ({"image": "in/a.png", "keep": [0, 0, 99, 8]}, "The box"),
        ({"reference": "in/a.png@0,0,99,8"}, "The box"),
        ({"image": "in/a.png", "extend": [0, 0, 10**400, 0]}, "extend is"),
        ({"text": "caf\udce9"}, "The prompt 'caf\\udce9' is not valid UTF-8"),
    ]:
        assert run_generate([*ROWS, row]) != 0
        assert f"line 5: {cause}" in capsys.readouterr().err and not (tmp_path / "out").exists()
    extend_row = {"text": "熊猫", "image": "in/a.png", "extend": [0, 0, 8, 0], "seed": 7}
    assert run_generate([ROWS[0], extend_row]) == 0
    actual = [*map(Image.open, sorted((tmp_path / "out").iterdir()))]
    expected = model.generate("cat, asleep", image=image_path, strength=0.5, seed=3)
    expected += model.generate("熊猫", image=image_path, extend=(0, 0, 8, 0), seed=7)
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in expected]
    records = [json.loads(x.text["settings"]) for x in actual]
    assert (records[0]["strength"], records[1]["extend"]) == (0.5, [0, 0, 8, 0])
