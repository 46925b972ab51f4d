import inspect
import re
from pathlib import Path

from tools import build_api_reference as api_reference
from ufc_jax.config import defaults
from ufc_jax.settings.rules import flatten_config

ROOT = Path(__file__).parents[1]


def test_the_config_reference_has_every_setting_with_its_default():
    documented = {}
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs/config.md").read_text(), re.M):
        header, _, *rows = ([x.strip(" `") for x in row.split("|")] for row in table.splitlines())
        for row in rows:
            for section, value in zip(header[2:-2], row[2:-2], strict=True):
                documented[f"{section}.{row[1]}".removeprefix("Default.")] = value
    separately_documented = ("sampler.", "autoregressive.", "stackgan_first.")
    settings = {
        k: v
        for k, v in flatten_config(defaults()).items()
        if not k.startswith(separately_documented)
    }
    assert documented == {key: str(value) or "empty" for key, value in settings.items()}


def test_every_link_resolves():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page, anchor)


def test_api_reference_is_up_to_date():
    assert api_reference.OUTPUT_PATH.read_text() == api_reference.build_page()


def test_public_docstrings_name_every_parameter():
    missing = [
        f"{path}({parameter.name})"
        for path, target in api_reference.iterate_public_objects()
        for parameter in api_reference.get_parameters(target)
        if not re.search(rf"\b{parameter.name}[:,`]", inspect.getdoc(target) or "")
    ]
    assert not missing
