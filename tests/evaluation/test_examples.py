import pytest

import ufc_jax
from tests.helpers import NO_EVALS, encode_image, make_noise_image, make_smoke_config, write_files
from ufc_jax import read_dataset
from ufc_jax.evaluation.eval_model import EvalModel
from ufc_jax.evaluation.examples import select_examples


def select_for_model(model, data=None, split=None):
    models = [EvalModel("", model.run, model)]
    return select_examples(models, data, split, limit=1000, require_captions=False)


def test_training_images_are_identified_by_content_and_excluded(smoke, model, tmp_path):
    train, validation = (read_dataset("builtin://emoji", x) for x in ("train", "validation"))
    images = [example.image for example in train[:5] + validation[:3]]
    files = {f"test/{index}.bmp": encode_image(image, "BMP") for index, image in enumerate(images)}
    data = write_files(tmp_path / "data", files)
    ufc_jax.export(smoke, tmp_path / "export", include_image_hashes=True)
    for loaded_model in (model, ufc_jax.load(tmp_path / "export")):
        examples, _, method = select_for_model(loaded_model, data)
        assert [x.name for x in examples] == ["test/5.bmp", "test/6.bmp", "test/7.bmp"]
        assert method["trained_on"] == "5 of 8, left out"
    with pytest.raises(ufc_jax.UserError, match="Trained on: 5 of 5"):
        select_for_model(model, {"test": [(image, "a") for image in images[:5]]})
    assert len(select_for_model(model, split="train").examples) == len(train)


@pytest.mark.slow
def test_training_images_of_a_parent_model_are_excluded(smoke, tmp_path):
    settings = NO_EVALS | {"vqgan.pretrained": smoke, "ufc_bert.init_from": smoke}
    settings |= {"ufc_bert.steps": 1, "autoregressive.enabled": False}
    parent_examples = [(x.image, "a") for x in read_dataset("builtin://emoji", "train")[:4]]
    new_examples = [(make_noise_image(16, 16, seed), "b") for seed in range(12)]
    data = {"train": new_examples[:9], "test": parent_examples + new_examples[9:]}
    model = ufc_jax.train(make_smoke_config(settings), tmp_path, data)
    assert select_for_model(model).method["trained_on"] == "4 of 7, left out"
