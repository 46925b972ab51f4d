"""An export of a run from an earlier release must not disclose the words of a single caption."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor

import ufc_jax
from ufc_jax.data.token_cache import EncodedExamples, write_cache
from ufc_jax.storage.opening import open_run
from ufc_jax.text import tokenizer as tokenizer_module
from ufc_jax.text.tokenizer import Tokenizer

SHARED_CAPTIONS = ["a red ball", "a red ball", "blue shirt", "a blue shirt", "cat", "cat"]
CAPTIONS = [*SHARED_CAPTIONS, "red shirt of kowalczyk, kowalczyk"]


@pytest.fixture
def stored(tmp_path):
    """Runs and exports from an earlier release, of a UFC-BERT and a DM-GAN."""
    with tarfile.open(Path(__file__).parents[1] / "stored/format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def legacy_tokenizer(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "remove_rare_tokens", lambda model, captions: model)
    tokenizer = Tokenizer.train(CAPTIONS, 1_000)
    assert b"kowalczyk" in tokenizer.model
    return tokenizer


def write_token_cache(directory, tokenizer, captions):
    encoded = EncodedExamples(None, [[tokenizer.encode(caption)] for caption in captions])
    write_cache(directory / "train", len(captions), lambda _: encoded)


def replace_tokenizer(workdir, tokenizer, captions, init_from=""):
    """The original token cache remains, as a stale one."""
    path = workdir / "ufc_bert/stage.json"
    record = json.loads(path.read_text())
    record["sources"]["text"] = tokenizer.fingerprint
    record["settings"]["ufc_bert.init_from"] = str(init_from)
    path.write_text(json.dumps(record))
    (workdir / "ufc_bert/text.model").write_bytes(tokenizer.model)
    write_token_cache(workdir / "tokens/current", tokenizer, captions)
    return workdir


def export_tokenizer(workdir, **options):
    ufc_jax.export(workdir, output_directory := workdir.with_name("shared"), **options)
    tokenizer = Tokenizer((output_directory / "text.model").read_bytes())
    record = open_run(output_directory).get_record("ufc_bert")
    assert record["sources"]["text"] == tokenizer.fingerprint
    return tokenizer


@pytest.mark.parametrize("mirror", [False, True])
def test_export_redacts_rare_words_and_preserves_other_ids(
    stored, legacy_tokenizer, mirror, caplog
):
    workdir = replace_tokenizer(stored / "ufc_bert/run", legacy_tokenizer, CAPTIONS * (1 + mirror))
    record = json.loads((workdir / "run.json").read_text())
    record["config"]["data"]["mirror"] = mirror
    (workdir / "run.json").write_text(json.dumps(record))

    tokenizer = export_tokenizer(workdir)
    processor = SentencePieceProcessor(model_proto=tokenizer.model)
    tokens = processor.id_to_piece([*range(len(legacy_tokenizer))])
    assert not [token for token in tokens if len(token) > 2 and token in "▁kowalczyk"]
    assert b"kowa" not in tokenizer.model and "earlier release" not in caplog.text
    for prompt in (*SHARED_CAPTIONS, "cat ball blue a"):
        assert tokenizer.encode(prompt) == legacy_tokenizer.encode(prompt)
    assert tokenizer.decode(tokenizer.encode("kowalczyk")) == "kowalczyk"


def test_export_without_token_cache_requires_include_rare_words(stored, legacy_tokenizer):
    workdir = replace_tokenizer(stored / "ufc_bert/run", legacy_tokenizer, CAPTIONS)
    shutil.rmtree(workdir / "tokens")
    with pytest.raises(ufc_jax.UserError, match="include_rare_words=True"):
        export_tokenizer(workdir)
    assert export_tokenizer(workdir, include_rare_words=True).model == legacy_tokenizer.model


@pytest.mark.parametrize("parent_kind", ["run", "export"])
def test_fine_tuned_export_retains_inherited_words(stored, legacy_tokenizer, parent_kind, caplog):
    workdir = shutil.copytree(stored / "ufc_bert/run", stored / "fine_tuned")
    replace_tokenizer(stored / "ufc_bert/run", legacy_tokenizer, CAPTIONS)
    extended = legacy_tokenizer.extend_vocabulary(["red nowak", "red jacket"] * 2, 100)
    captions = ["red nowak", "red jacket", "a jacket"]
    replace_tokenizer(workdir, extended, captions, init_from=stored / "ufc_bert" / parent_kind)

    tokenizer = export_tokenizer(workdir)
    assert b"nowak" in extended.model and b"nowak" not in tokenizer.model
    assert tokenizer.encode("blue shirt jacket") == extended.encode("blue shirt jacket")
    # An export has no token cache, so its words stay, with a warning.
    assert (b"kowalczyk" in tokenizer.model) == (parent_kind == "export")
    assert ("earlier release" in caplog.text) == (parent_kind == "export")


def test_redacted_export_generates_the_same_images(stored):
    ufc_jax.export(workdir := stored / "dmgan/run", stored / "shared")
    model, exported = ufc_jax.load(workdir), ufc_jax.load(stored / "shared")
    assert exported.tokenizer.model != model.tokenizer.model
    assert exported.generate("a red ball on a table") == model.generate("a red ball on a table")
