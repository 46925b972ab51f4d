"""Builds the quickstart's data and the image grids' font in ufc_jax/assets from Debian packages.

apt-get install fonts-noto-color-emoji unicode-cldr-core fonts-noto-cjk
python tools/build_emoji.py
"""

import io
import re
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
from fontTools import subset
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont

SYSTEM_DATA_DIRECTORY = Path("/usr/share")
CLDR_DIRECTORY = SYSTEM_DATA_DIRECTORY / "unicode/cldr/common"
ASSETS_DIRECTORY = Path(__file__).parents[1] / "ufc_jax/assets"
IMAGE_SIZE, GLYPH_SIZE = 64, 136
# Categories that are distinguishable at low resolution, unlike signs, flags, buildings and people.
CATEGORY_PATTERN = re.compile(
    r"face-(positive|role|fantasy)|emotion|clothing|animal-|plant-|food-|drink"
    r"|transport-(ground|water|air)|sky|event|^sport|musical"
)


def read_emoji_names(language: str) -> dict[str, str]:
    annotations = ElementTree.parse(CLDR_DIRECTORY / f"annotations/{language}.xml").iter(
        "annotation"
    )
    return {
        annotation.attrib["cp"]: annotation.text or ""
        for annotation in annotations
        if annotation.get("type") == "tts"
    }


def select_emoji() -> list[str]:
    selected = set()
    for line in (CLDR_DIRECTORY / "properties/labels.txt").read_text().splitlines():
        if line.startswith("[") and CATEGORY_PATTERN.search(line.split(";")[-1].strip()):
            character_ranges = re.sub(r"\{.*?\}", "", line[1 : line.index("]")])
            for first, last in re.findall(r"(.)(?:-(.))?", character_ranges):
                selected |= set(map(chr, range(ord(first), ord(last or first) + 1)))
    return sorted(selected)


def render_emoji(emoji: str, font: ImageFont.FreeTypeFont) -> bytes:
    image, file = Image.new("RGB", (GLYPH_SIZE, GLYPH_SIZE), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((0, 4), emoji, font=font, embedded_color=True)
    image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS).save(
        file, "WEBP", quality=95, method=6
    )
    return file.getvalue()


def write_label_font(extra_characters: str) -> None:
    """Subsets the font to Latin, Greek, Cyrillic, kana and GB 2312's 3,755 level-1 characters."""
    rows = [*range(0xA1, 0xAA), *range(0xB0, 0xD8)]
    pairs = (bytes([row, cell]) for row in rows for cell in range(0xA1, 0xFF))
    text = "".join(pair.decode("gb2312", "ignore") for pair in pairs)
    font = TTFont(
        SYSTEM_DATA_DIRECTORY / "fonts/opentype/noto/NotoSansCJK-Regular.ttc", fontNumber=2
    )
    subsetter = subset.Subsetter(
        subset.Options(layout_features=[], hinting=False, desubroutinize=True)
    )
    subsetter.populate(text=text + extra_characters, unicodes=range(0x20, 0x180))
    subsetter.subset(font)
    font.flavor = "woff"
    font.save(ASSETS_DIRECTORY / "labels.woff")


def main() -> None:
    english, chinese = read_emoji_names("en"), read_emoji_names("zh")
    font = ImageFont.truetype(SYSTEM_DATA_DIRECTORY / "fonts/truetype/noto/NotoColorEmoji.ttf", 109)
    rows = [
        {
            "id": f"{ord(emoji):x}",
            "captions": [english[emoji], chinese[emoji]],
            "image": render_emoji(emoji, font),
        }
        for emoji in select_emoji()
        if emoji in english and emoji in chinese
    ]
    pq.write_table(pa.Table.from_pylist(rows), ASSETS_DIRECTORY / "emoji.parquet")
    write_label_font("".join(chinese.values()))
    print(f"{len(rows)} emoji")


if __name__ == "__main__":
    main()
