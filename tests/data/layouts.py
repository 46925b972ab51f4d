"""One small data set, saved in every layout. `LAYOUTS` maps a layout to its files."""

import io
import json
import pickle
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import COLORS, make_solid_png

COLOR_NAMES = [*COLORS]
CAPTIONS = {color: f"a {color} café sign, 5 feet" for color in COLOR_NAMES}
SPLITS = dict(zip(COLOR_NAMES, ("train", "train", "validation", "test"), strict=True))


def make_tar(members, tar_format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info, content = (
                tarfile.TarInfo(name),
                content.encode() if isinstance(content, str) else content,
            )
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def make_zip(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def make_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def make_files(pattern, content=make_solid_png):
    """Returns a file for each color. `pattern` may contain {color}, {index} and {split}."""
    return {
        pattern.format(color=color, index=index, split=SPLITS[color]): content(color)
        for index, color in enumerate(COLOR_NAMES)
    }


def format_table(pattern, header=""):
    return header + "".join(
        pattern.format(color=color, index=index, split=SPLITS[color], caption=CAPTIONS[color])
        + "\r\n"
        for index, color in enumerate(COLOR_NAMES)
    )


def get_split_colors(split):
    return [color for color in COLOR_NAMES if SPLITS[color] == split]


def make_split_files(pattern, content):
    return {
        pattern.format(split=split): content(get_split_colors(split))
        for split in {*SPLITS.values()}
    }


def make_sample_files(colors, caption="{color}.txt"):
    return {
        name: content
        for color in colors
        for name, content in [
            (f"{color}.png", make_solid_png(color)),
            (caption.format(color=color), CAPTIONS[color]),
        ]
    }


def make_coco_json(colors):
    images = [{"id": COLOR_NAMES.index(color), "file_name": f"{color}.png"} for color in colors]
    annotations = [
        {"image_id": COLOR_NAMES.index(color), "caption": CAPTIONS[color]} for color in colors
    ]
    return json.dumps({"info": {}, "images": images, "annotations": annotations})


def make_json_sidecar(color):
    return json.dumps({"caption": CAPTIONS[color], "url": f"https://example.invalid/{color}.jpg"})


def make_img2dataset_parquet(colors):
    rows = [
        {
            "caption": CAPTIONS[color],
            "key": color,
            "status": "success",
            "jpg": make_solid_png(color),
        }
        for color in colors
    ]
    return make_parquet(
        [*rows, {"caption": "lost", "key": "x", "status": "failed_to_download", "jpg": None}]
    )


SPLIT_IMAGES, FLAT_IMAGES = make_files("{split}/{color}.png"), make_files("shots/{color}.png")
SIDECAR_FILES = SPLIT_IMAGES | make_files("{split}/{color}.txt", CAPTIONS.get)
SPLIT_LISTS = make_split_files(
    "lists/{split}.txt",
    lambda colors: "\r\n".join(f"{color}.png" for color in colors).encode("utf-16"),
)
ROWS = [
    {"file_name": f"{color}.png", "text": CAPTIONS[color], "Split": SPLITS[color].title()}
    for color in COLOR_NAMES
]
CONTROLNET_ROWS = [
    {
        "image": f"shots/{color}.png",
        "conditioning_image": f"maps/{color}.png",
        "text": CAPTIONS[color],
        "split": SPLITS[color],
    }
    for color in COLOR_NAMES
]
KARPATHY_ROWS = [
    {
        "filename": f"{color}.png",
        "split": SPLITS[color],
        "sentences": [{"raw": CAPTIONS[color], "tokens": []}],
    }
    for color in COLOR_NAMES
]

LAYOUTS = {
    "caption files": SIDECAR_FILES,
    "in Windows-1252": SPLIT_IMAGES
    | make_files("{split}/{color}.txt", lambda color: f"{CAPTIONS[color]}\r\n".encode("cp1252")),
    ".caption files": make_files("{split}_set/{color}.png")
    | make_files("{split}_set/{color}.caption", CAPTIONS.get),
    "JSON files": make_files("cars_{split}/{color}.png")
    | make_files("cars_{split}/{color}.json", make_json_sidecar),
    "birds": make_files("CUB/images/00{index}.Gull/a.png")
    | make_files("text/00{index}.Gull/a.txt", CAPTIONS.get)
    | make_split_files(
        "{split}/filenames.pickle",
        lambda x: pickle.dumps([f"00{COLOR_NAMES.index(color)}.Gull/a" for color in x], 2),
    ),
    "flowers": make_files("jpg/{color}.png")
    | make_files("text_c10/class_{index}/{color}.txt", CAPTIONS.get)
    | SPLIT_LISTS,
    "COCO's tree": make_files("{split}2014/{color}.png")
    | make_files("text/{color}.txt", CAPTIONS.get),
    "COCO": make_files("{split}2017/{color}.png")
    | make_split_files("annotations/captions_{split}2017.json", make_coco_json)
    | {"annotations/instances_train2017.json": "{}"},
    "metadata.csv": FLAT_IMAGES
    | {
        "metadata.csv": format_table(
            '{color}.png;"{caption}";{split}', "File Name;Text;SPLIT\r\n"
        ).encode("utf-8-sig")
    },
    "a table in another directory": FLAT_IMAGES
    | {
        "tables/all.csv": format_table(
            'C:\\me\\shots\\{color}.png,"{caption}",{split}', "path,caption,set\n"
        )
    },
    "a table for each split": make_files("{split}/0{index}.png")
    | make_split_files(
        "{split}.csv",
        lambda x: (
            "image,text\n"
            + "".join(f'0{COLOR_NAMES.index(color)}.png,"{CAPTIONS[color]}"\n' for color in x)
        ),
    ),
    "metadata.parquet": make_files("{color}.png") | {"metadata.parquet": make_parquet(ROWS)},
    "JSON records": FLAT_IMAGES | {"data.json": json.dumps(ROWS, indent=1).encode("utf-8-sig")},
    "JSON by name": SPLIT_IMAGES
    | {"captions.json": json.dumps({f"{color}.png": [CAPTIONS[color]] for color in COLOR_NAMES})},
    "JSON by split": FLAT_IMAGES
    | {
        "meta.json": json.dumps(
            {
                s: {color: {"caption": CAPTIONS[color]} for color in get_split_colors(s)}
                for s in SPLITS.values()
            }
        )
    },
    "Karpathy's": FLAT_IMAGES
    | {"dataset.json": json.dumps({"images": KARPATHY_ROWS, "dataset": "x"})},
    "a second column": FLAT_IMAGES
    | make_files("maps/{color}.png")
    | {"all.jsonl": "\n".join(map(json.dumps, CONTROLNET_ROWS))},
    "tokens": FLAT_IMAGES
    | {"all.token.txt": format_table("{color}.png#0\t{caption}")}
    | SPLIT_LISTS,
    "no header": FLAT_IMAGES
    | {"list.csv": format_table('{color}.png,"{caption}",{split}').encode("cp1252")},
    "spaces": FLAT_IMAGES
    | {
        "list.txt": format_table("shots/{color}.png {caption}"),
        "splits.json": json.dumps({s: get_split_colors(s) for s in SPLITS.values()}),
    },
    "a table of splits": make_files("{color}.png")
    | make_files("{color}.txt", CAPTIONS.get)
    | {"splits.csv": format_table("{color}.png,{split}", "file,split\n")},
    "WebDataset": make_split_files("{split}-000.tar", lambda x: make_tar(make_sample_files(x))),
    "named fields": make_split_files(
        "{split}/0.tar",
        lambda x: make_tar(make_sample_files(x, "{color}.en.txt") | {f"{x[0]}.clip.npy": b"\x93"}),
    ),
    "img2dataset's shards": make_split_files(
        "{split}/00000.tar",
        lambda x: make_tar(
            make_sample_files(x) | {f"{color}.json": make_json_sidecar(color) for color in x}
        ),
    )
    | make_split_files(
        "{split}/00000.parquet", lambda x: make_parquet([{"url": "u", "status": "success"}])
    )
    | make_split_files("{split}/00000_stats.json", lambda x: "{}"),
    "img2dataset's files": make_files("{split}/00000/{color}.png")
    | make_files("{split}/00000/{color}.txt", lambda color: CAPTIONS[color].replace(", ", ",\n"))
    | make_files("{split}/00000/{color}.json", make_json_sidecar)
    | make_split_files("{split}/00000.parquet", lambda x: make_parquet([{"url": "u"}])),
    "img2dataset's Parquet": make_split_files("{split}/00000.parquet", make_img2dataset_parquet),
    "Parquet": {
        "all.parquet": make_parquet(
            [
                x | {"image": {"bytes": make_solid_png(color)}}
                for color, x in zip(COLOR_NAMES, ROWS, strict=True)
            ]
        )
    },
    "one zip": {
        "all.zip": make_zip(
            {name.replace("/", "\\"): content for name, content in SIDECAR_FILES.items()}
        )
    },
    "a zip for each split": make_split_files(
        "{split}.zip", lambda x: make_zip(make_sample_files(x), zipfile.ZIP_STORED)
    ),
}
