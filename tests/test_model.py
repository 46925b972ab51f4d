import jax.monitoring
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import ufc_jax
from tests.helpers import make_noise_image
from ufc_jax.ufc_bert.sampling.batch_sampling import sample_batch

PROMPTS = ["red apple", "熊猫", "cat face", "rocket", "", "snowman", "a dog", "rose"]


def stack_images(images):
    return np.stack([np.asarray(image) for image in images])


def test_num_images_are_generated_for_each_text_in_turn(model):
    images = model.generate(PROMPTS[:2], num=4)
    assert {(p.mode, p.size) for p in images} == {("RGB", (16, 16))}
    np.testing.assert_array_equal(
        stack_images(images), stack_images(model.generate([PROMPTS[0]] * 4 + [PROMPTS[1]] * 4))
    )
    assert len({p.tobytes() for p in images}) == 8


def test_seed_determines_the_images(model):
    first, again, other = (stack_images(model.generate(PROMPTS, seed=seed)) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any((1, 2, 3)).all()


def test_image_does_not_depend_on_other_prompts_in_its_batch(model):
    expected = stack_images(model.generate(PROMPTS))
    others = stack_images(model.generate(["a much longer prompt"] * 3 + PROMPTS[3:4] + ["x"] * 4))
    np.testing.assert_array_equal(others[3], expected[3])
    np.testing.assert_allclose(np.int64(model.generate(PROMPTS[0])[0]), expected[0], atol=2)


def test_second_call_does_not_compile(model):
    def generate_with_all_controls(text, size, seed):
        source, mask = make_noise_image(*size), Image.linear_gradient("L").resize(size)
        model.generate(text, [(source, (0, 0, 9, 9 + seed))], source, mask, seed=seed)

    generate_with_all_controls("cat", (40, 30), 0)
    events = []

    def record_event(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        generate_with_all_controls("a longer prompt than before", (25, 70), 30)
        assert not events
        jax.jit(lambda x: x + 1)(1)
        assert any("compile" in name for name in events)  # so the listener works
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("size", [(16, 16), (131, 57), (9, 12)])
def test_preserved_pixels_are_byte_equal_and_hidden_pixels_have_no_effect(model, size):
    hidden = np.zeros(size[::-1], bool)
    hidden[size[1] // 2 :, 3:], hidden[1, 1] = True, True
    mask, source = Image.fromarray(hidden), make_noise_image(*size)
    other = Image.composite(make_noise_image(*size, seed=1), source, mask)
    result, again = (
        np.asarray(model.generate("cat", image=x, mask=mask)[0]) for x in (source, other)
    )
    np.testing.assert_array_equal(result[~hidden], np.asarray(source)[~hidden])
    np.testing.assert_array_equal(result, again)
    assert (result[hidden] != np.asarray(source)[hidden]).mean() > 0.9
    assert source.tobytes() == make_noise_image(*size).tobytes()


def test_mask_may_be_white_on_transparent_but_must_have_white(model):
    source, layer, plain = (
        make_noise_image(16, 16),
        Image.new("RGBA", (16, 16)),
        Image.new("L", (16, 16)),
    )
    assert model.generate(image=source, mask=plain)[0].tobytes() == source.tobytes()
    layer.paste("black", (0, 0, 16, 8))
    with pytest.raises(ufc_jax.UserError, match="no white"):
        model.generate(image=source, mask=layer)
    layer.paste("white", (0, 0, 16, 8))
    plain.paste(255, (0, 0, 16, 8))
    assert model.generate(image=source, mask=layer) == model.generate(image=source, mask=plain)


def test_only_the_erased_source_image_is_accepted_as_a_mask(model):
    source, hole = make_noise_image(32, 32), Image.new("L", (32, 32))
    hole.paste(255, (8, 8, 20, 20))
    (erased := source.convert("RGBA")).paste(0, mask=hole)
    expected = model.generate("cat", image=source, mask=hole)
    assert model.generate("cat", image=erased, mask=erased) == expected
    assert model.generate("cat", image=source, mask=erased) == expected
    for image, mask in ((source, source), (make_noise_image(32, 32, 1), erased)):
        with pytest.raises(ufc_jax.UserError, match="mask is a photo"):
            model.generate("cat", image=image, mask=mask)


def test_text_and_references_reach_the_network(model):
    def get_first_scores(**controls):
        return model.trace(**controls)[0][2:4]

    dark, light = (Image.new("RGB", (30, 30), color) for color in ("black", "white"))
    controls = [
        {},
        {"text": "cat"},
        {"text": "rose"},
        {"references": [dark]},
        {"references": [light]},
    ]
    assert len({get_first_scores(**control) for control in controls}) == 5


def test_trace_ends_in_the_generated_image(model):
    trace = model.trace("cat", seed=3)
    (chosen,) = (iteration for iteration in trace if iteration.chosen)
    assert chosen is trace[-1]
    assert chosen.image == model.generate("cat", seed=3)[0]


def test_negative_prompt_equal_to_the_prompt_cancels_guidance(model):
    unguided = ufc_jax.Sampler(**model.config.sampler.to_dict() | {"guidance": 0})
    plain = model.generate("cat", num=8, sampler=unguided)
    assert model.generate("cat", num=8, negative="cat") == plain != model.generate("cat", num=8)
    with pytest.raises(ufc_jax.UserError, match="needs a sampler with guidance"):
        model.generate("cat", negative="dog", sampler="pnag")


def test_guidance_scale_does_not_recompile(model):
    first = model.generate("cat", num=8, sampler=model.resolve_sampler(None, guidance=1))
    programs = sample_batch._cache_size()
    assert model.generate("cat", num=8, sampler=model.resolve_sampler(None, guidance=9)) != first
    assert sample_batch._cache_size() == programs


def sample_greedily(predict, key, preserved):
    return jnp.where(preserved < 0, predict(preserved[None]).logits[0].argmax(-1), preserved)


def test_function_sampler_receives_guided_logits(model):
    inputs = model.encode_prompts(model.request(PROMPTS))
    conditional, unconditional = (
        jax.jit(model.network.apply)(model.variables, controls, inputs.preserved).logits
        for controls in (
            model.network.pack_controls(inputs),
            model.network.pack_negative_controls(inputs),
        )
    )
    for guidance in (0, 30):
        expected = model.decode_codes(
            np.argmax(conditional + guidance * (conditional - unconditional), -1)
        )
        np.testing.assert_array_equal(
            model.generate(PROMPTS, sampler=sample_greedily, guidance=guidance), expected
        )
    (step,) = model.trace("cat", sampler=sample_greedily)
    assert step.relevance == pytest.approx(model.judge("cat", [step.image]).relevance[0], abs=0.05)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda p, k, x: x[None], "integer codes"),
        (lambda p, k, x: x, "between 0 and 63"),
        (3, "a function"),
    ],
)
def test_invalid_sampler_raises_user_error(model, sampler, message):
    with pytest.raises(ufc_jax.UserError, match=message):
        model.generate("cat", sampler=sampler)


def test_truncated_prompt_logs_a_warning(model, caplog):
    model.generate("cat " * 20)
    assert "cut to the model's 8 tokens" in caplog.text


def test_unknown_words_log_one_warning(model, caplog):
    model.generate(["zorblat cat", "cat", "red quuxle"])
    (warning,) = caplog.messages
    assert "'zorblat' (and 1 more" in warning


def test_vqgan_accepts_any_number_of_images(model):
    pixels = stack_images([make_noise_image(16, 16, seed) for seed in range(7)])
    codes = model.vqgan.encode(pixels)
    restored = model.vqgan.decode(codes)
    assert (codes.shape, restored.shape, restored.dtype) == ((7, 4, 4), pixels.shape, np.uint8)
    with pytest.raises(ufc_jax.UserError, match="uint8"):
        model.vqgan.encode(pixels / 255)
    with pytest.raises(ufc_jax.UserError, match="between 0 and 63"):
        model.vqgan.decode(codes + 64)
