import jax
import numpy as np
import pytest
from PIL import Image

import ufc_jax
from tests.helpers import make_noise_image, make_smoke_config, read_logged_values
from ufc_jax.nets.transformer import TransformerConfig
from ufc_jax.ufc_bert.autoregressive import Autoregressive
from ufc_jax.ufc_bert.sequence import EOT, EOV, FDL, PAD, REL, ControlSequence, SequenceSpec


@pytest.fixture(scope="module")
def baseline(smoke):
    return ufc_jax.load(smoke / "autoregressive")


def test_cached_decoding_gives_the_logits_of_a_full_pass():
    layout, config = SequenceSpec((2, 3), 10, 5, 2, 4), TransformerConfig(2, 16, 2, 0)
    network = Autoregressive(layout, config, "float32", code_vectors=True)
    rng = np.random.default_rng(0)
    abstract_params = jax.eval_shape(network.init_params, jax.random.key(0))
    variables = {"params": abstract_params, "frozen": {"vqgan": {"vectors": np.empty((10, 4))}}}
    variables = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.5, x.shape)), variables)
    tokens = np.array([[REL, FDL, 18, 19, EOT, EOV], [REL, FDL, EOT, EOV, PAD, PAD]])
    controls, target = ControlSequence(tokens, tokens % 3), rng.integers(0, 10, (2, 6))
    apply = jax.jit(network.apply, static_argnames="method")

    expected = apply(variables, controls, target)
    cache = apply(variables, controls, method="prefill_cache")
    for i in range(6):
        prefix = np.where(np.arange(6) < i, target, -1)  # a non-causal full pass would differ
        logits, cache = apply(variables, controls, cache, prefix, np.int32(i), method="decode_step")
        np.testing.assert_allclose(logits, expected[:, i], atol=1e-4)


def test_size_and_budget_default_to_those_of_ufc_bert(baseline, model):
    shapes = (
        jax.tree.map(np.shape, x.variables["params"]["transformer"]) for x in (baseline, model)
    )
    assert next(shapes) == next(shapes)
    config = make_smoke_config(
        {"ufc_bert.steps": 7, "ufc_bert.network.layers": 3, "autoregressive.batch_size": 4}
    )
    assert (config.autoregressive.steps, config.autoregressive.network.layers) == (7, 3)
    assert (config.autoregressive.batch_size, config.ufc_bert.batch_size) == (4, 8)


def test_loss_decreases_and_images_are_independent_of_the_batch(baseline, smoke):
    loss = read_logged_values(smoke / "autoregressive", "loss")
    assert loss[40] < loss[10]
    cats, mixed = baseline.generate("cat", num=8), baseline.generate(["cat"] + ["dog"] * 7)
    assert cats[0] == mixed[0] and len({image.tobytes() for image in cats}) == 8
    assert baseline.generate("cat") == cats[:1]  # a batch of one uses another matmul


def test_only_a_raster_prefix_can_be_preserved(baseline):
    lower_half, image = Image.new("L", (16, 16)), make_noise_image(16, 16)
    lower_half.paste(255, (0, 8, 16, 16))
    inputs = baseline.encode_prompts(baseline.request("cat", num=8))
    codes, _ = baseline.sample_codes(
        inputs.with_preserved(np.array([*range(8), *[-1] * 8], np.int32))
    )
    assert (codes[:, :8] == np.arange(8)).all()
    assert len(baseline.generate("cat", image=image, mask=lower_half, num=8)) == 8
    with pytest.raises(ufc_jax.UserError, match="only the top"):
        baseline.generate(image=image, mask=lower_half.rotate(180))
    with pytest.raises(ufc_jax.UserError, match="no sampler"):
        baseline.generate(sampler="mnag")
