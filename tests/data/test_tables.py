import pytest

from tests.helpers import get_captions_by_color, make_solid_png, write_files
from ufc_jax import UserError, read_dataset

IMAGE_FILES = {"a.png": make_solid_png("red"), "b.png": make_solid_png("blue")}
EXPECTED = {"red": ("red, plain; new",), "blue": ("0501",)}


def read_table(directory, content, name="metadata.csv", **options):
    return read_dataset(write_files(directory, IMAGE_FILES | {name: content}), **options)


@pytest.mark.parametrize(
    "content",
    [
        'file_name,text\nb.png,0501\na.png,"red, plain; new"',
        'File Name;CAPTION\r\na.png;"red, plain; new"\r\n;\r\n\r\nb.png;0501\r\n',
        "filename\tprompt\ra.png\tred, plain; new\rb.png\t0501\r".encode("utf-16"),
        'sep=,\nImage\n,\n,id,file_name,text,\n,1,a.png,"red,\nplain; new",\n,2,b.png,0501,\n',
        '"text", "image"\n"red, plain; new", "./A.PNG"\n"text", "image"\n0501, b\n',
        "image|Description\na.png|red, plain; new\nb.png|0501\0\na.png|red, plain; new\n",
    ],
)
def test_spreadsheet_variants(tmp_path, content):
    dataset = read_table(tmp_path, content)
    assert get_captions_by_color(dataset) == EXPECTED
    assert not dataset.skipped


def test_json_lines_variants(tmp_path):
    lines = '{"File_Name": "a.png", "Text": ["red\u2028dress", 1.50]},\r\n\r\n'
    lines += '{"file_name": "b.png", "text": null}'
    dataset = read_table(tmp_path, lines.encode("utf-8-sig"), "Metadata.JSONL")
    assert get_captions_by_color(dataset) == {"red": ("red dress", "1.50"), "blue": ()}


@pytest.mark.parametrize(
    "content",
    ["file,caption_1,caption_2\na.png,x,y\nb.png,z,", "file,text,text\na.png,x,y\nb.png,z",
     "file,text\na.png,x\nb.png,z\na.png,y"],
)  # fmt: skip
def test_several_captions(tmp_path, content):
    assert get_captions_by_color(read_table(tmp_path, content, "list.csv")) == {
        "red": ("x", "y"),
        "blue": ("z",),
    }


def test_each_split_may_have_a_table(tmp_path):
    files = {
        "train/images/1.png": make_solid_png("red"),
        "train/metadata.csv": "file_name,text\nimages\\1.png,red",
        "test/images/1.png": make_solid_png("blue"),
        "test/metadata.csv": "file_name,text\n1.png,blue",
    }
    assert get_captions_by_color(read_dataset(write_files(tmp_path, files))) == {
        "red": ("red",),
        "blue": ("blue",),
    }
    assert get_captions_by_color(read_dataset(tmp_path, "test")) == {"blue": ("blue",)}


def test_flickr_captions_txt_is_a_table(tmp_path):
    dataset = read_table(tmp_path, "image,caption\na.png,red\nb.png,blue", "captions.txt")
    assert get_captions_by_color(dataset) == {"red": ("red",), "blue": ("blue",)}


def test_unknown_column_is_not_used_as_captions(tmp_path):
    with pytest.raises(UserError, match=r"which of \['price'\]"):
        read_table(tmp_path, "file_name,price\na.png,12.50\nb.png,8")
    assert get_captions_by_color(read_dataset(tmp_path, caption_column="none")) == {
        "red": (),
        "blue": (),
    }


def test_columns_can_be_named(tmp_path):
    content = "Foto,Titel,Preis\na.png,rot,1\nb.png,blau,2"
    with pytest.raises(UserError, match=r"data\.image_column"):
        read_table(tmp_path, content)
    with pytest.raises(UserError, match=r"data\.caption_column"):
        read_table(tmp_path, content, image_column="Foto")
    dataset = read_table(tmp_path, content, image_column="Foto", caption_column="Titel")
    assert get_captions_by_color(dataset) == {"red": ("rot",), "blue": ("blau",)}


@pytest.mark.parametrize("row", ["a.png,red, plain", "old/a.png,red", "../a.png,red", ",red"])
def test_invalid_row_is_skipped_with_its_line_number(tmp_path, row):
    dataset = read_table(tmp_path, f"file_name,text\n{row}\nb.png,blue")
    assert get_captions_by_color(dataset) == {"blue": ("blue",)}
    assert "metadata.csv line 2" in dataset.skipped[0]


@pytest.mark.parametrize("last_cell", ["blue", 'blue 5"'])
def test_unclosed_quotation_mark_raises(tmp_path, last_cell):
    with pytest.raises(UserError, match="line 2 has stray quotation marks"):
        read_table(tmp_path, f'file_name,text\na.png,"red\nb.png,{last_cell}\n')


def test_oversized_line_raises(tmp_path):
    with pytest.raises(UserError, match="a line of more than 1,048,576 bytes"):
        read_table(tmp_path, "file_name,text\na.png," + "x" * 2_000_000)


@pytest.mark.parametrize(
    ("cell", "caption"),
    [
        ('"Open" sign', '"Open" sign'),
        ('"Open sign', '"Open sign'),
        ('"""Open"" sign"', '"Open" sign'),
    ],
)
def test_tsv_quoting_is_optional(tmp_path, cell, caption):
    dataset = read_table(tmp_path, f'image\tcaption\na.png\t{cell}\nb.png\ta 5" nail\n', "all.tsv")
    assert get_captions_by_color(dataset) == {"red": (caption,), "blue": ('a 5" nail',)}
