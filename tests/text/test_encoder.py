import shutil

import numpy as np
import pytest

import ufc_jax
from tests.helpers import (
    COLORS,
    NO_EVALS,
    TOY,
    classify_colors,
    make_ball_pairs,
    make_smoke_config,
    make_tiny_gan_flags,
)
from tests.text.fake_bert import write_bert
from ufc_jax.data import token_cache
from ufc_jax.text.encoder import PretrainedTextEncoder, cache_caption_features

WORDS = ["a", "ball", "on", "table", *COLORS]


@pytest.fixture
def encoder_path(tmp_path):
    return write_bert(tmp_path / "encoder", WORDS)


def test_unsupported_model_type_is_rejected_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(ufc_jax.UserError, match="is a t5 model"):
        PretrainedTextEncoder.from_source(str(tmp_path))


def test_cached_features_equal_per_batch_features(encoder_path, tmp_path, monkeypatch):
    encoder = PretrainedTextEncoder.from_source(encoder_path)
    captions = [[encoder.encode(f"a {color} ball")] for color in COLORS] + [[]]
    token_cache.write_cache(tmp_path, 5, lambda _: token_cache.EncodedExamples(None, captions))
    tokens = token_cache.TokenCache(tmp_path, 8)
    token_ids = tokens.read_batch([4, 2, 0, 2]).text
    read_cached_features = cache_caption_features(encoder, tokens)
    monkeypatch.setattr("ufc_jax.text.encoder.MAX_CACHED_BYTES", 0)
    expected = cache_caption_features(encoder, tokens)(token_ids)
    monkeypatch.delattr(PretrainedTextEncoder, "compute_features")
    np.testing.assert_allclose(read_cached_features(token_ids), expected, atol=2e-3)
    assert expected[1:].any() and not expected[0].any()


@pytest.mark.slow
@pytest.mark.optimized
def test_model_learns_from_encoder_and_export_is_self_contained(
    toy, encoder_path, tmp_path, caplog
):
    workdir, export_directory = tmp_path / "run", tmp_path / "export"
    settings = TOY | NO_EVALS | {"text.encoder": encoder_path, "vqgan.pretrained": toy.run.path}
    model = ufc_jax.train(make_smoke_config(settings), workdir, make_ball_pairs())
    prompts = [f"a {color} ball on a table" for color in COLORS]
    assert classify_colors(images := model.generate(prompts)) == [*COLORS]
    unguided = model.generate(prompts[0], num=4, guidance=0)
    assert model.generate(prompts[0], num=4, negative=prompts[0]) == unguided

    ufc_jax.export(workdir, export_directory)
    shutil.rmtree(encoder_path)
    assert ufc_jax.load(export_directory).generate(prompts) == images
    assert str(tmp_path) not in (export_directory / "config.json").read_text()
    assert "never seen" not in caplog.text

    fine_tuning = dict.fromkeys(("vqgan.pretrained", "ufc_bert.init_from"), workdir)
    with pytest.raises(ufc_jax.UserError, match=r"text\.encoder="):
        ufc_jax.train(
            make_smoke_config(TOY | fine_tuning), tmp_path / "fine_tuned", make_ball_pairs()
        )
    other_weights = f"{write_bert(tmp_path / 'other', WORDS, seed=1)}/model.safetensors"
    shutil.copy(other_weights, workdir / "ufc_bert/encoder.model.safetensors")
    with pytest.raises(ufc_jax.UserError, match="not the text model"):
        ufc_jax.load(workdir)


@pytest.mark.slow
def test_gan_with_victr_is_conditioned_on_encoder(encoder_path, tmp_path, ball_data):
    # StackGAN's stage I compiles fastest, and all generators share the text encoder.
    settings = {"generator": "stackgan_first", "text.encoder": encoder_path, "stackgan.victr": True}
    settings |= {f"{stage}.review_every": 0 for stage in ("damsm", "stackgan_first")}
    _, *flags = make_tiny_gan_flags("stackgan", ball_data, **settings)
    model = ufc_jax.train(ufc_jax.load_config("stackgan_small", flags), tmp_path / "run")
    assert model.victr
    # Neither "a" nor "on" is a noun, so all three prompts have the same scene graph.
    image, same_tokens, other_tokens = (model.generate(f"{x} ball")[0] for x in ("a", " a", "on"))
    assert image == same_tokens != other_tokens
    assert not np.allclose(*model.matcher.embed_captions(["a red ball", "a blue ball"]))
