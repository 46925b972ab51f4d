"""Compares the metrics with reference implementations, on scikit-image's sample images."""

import numpy as np
import pytest
from PIL import Image
from scipy.linalg import sqrtm

from ufc_jax import metrics
from ufc_jax.metrics.features import normalize_rows
from ufc_jax.metrics.realism import RealismScorer
from ufc_jax.metrics.text_alignment import TextAlignmentScorer
from ufc_jax.nets.weights import locate_file
from ufc_jax.settings.common import DINOV2, INCEPTION, SIGLIP, VGG

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("hub")]


@pytest.fixture(scope="module")
def crops():
    """Eight crops of each of two images, [2, 8, 96, 120, 3]."""
    from skimage import data

    corners = [(y, x) for y in (20, 150) for x in (0, 100, 200, 300)]
    images = data.astronaut(), data.chelsea()
    return np.array([[image[y : y + 96, x : x + 120] for y, x in corners] for image in images])


def to_tensor(images):
    import torch

    return torch.tensor(np.asarray(images)).permute(0, 3, 1, 2) / 255


def load_state_dict(source):
    from safetensors.torch import load_file

    return load_file(locate_file(source, "model.safetensors"))


def assert_rows_close(actual, expected):
    errors = np.linalg.norm(actual - expected, axis=1)
    assert (errors < 1e-3 * np.linalg.norm(expected, axis=1)).all()


def assert_features_close(actual, expected_tensor):
    np.testing.assert_allclose(actual, expected := expected_tensor.detach().numpy(), 0, atol=1e-3)
    assert_rows_close(actual, expected)


def test_psnr_and_ssim_match_scikit_image(crops):
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    a = np.concatenate([crops[0], crops[0], 255 - crops[0] // 64])
    b = np.concatenate([crops[1], crops[0] // 8 * 8, 255 - crops[1] // 64])
    pairs = list(zip(a, b, strict=True))
    psnr = [peak_signal_noise_ratio(*pair) for pair in pairs]
    ssim = [structural_similarity(*pair, channel_axis=-1) for pair in pairs]
    np.testing.assert_allclose(metrics.psnr(a, b), psnr, atol=1e-4, rtol=0)
    np.testing.assert_allclose(metrics.ssim(a, b), ssim, atol=1e-4, rtol=0)


def test_lpips_matches_the_lpips_package(crops, monkeypatch):
    import lpips

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # its heads use the legacy format
    peer = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)  # `pnet_rand` avoids a download
    weights = load_state_dict(VGG)
    peer.net.load_state_dict(
        {key: weights["features." + key.split(".", 1)[1]] for key in peer.net.state_dict()}
    )
    expected = peer(*map(to_tensor, crops), normalize=True).detach().ravel()
    np.testing.assert_allclose(metrics.lpips(*crops), expected, atol=1e-4, rtol=0)


@pytest.fixture(params=["torchvision", "original FID"])
def inception_networks(request, tmp_path, monkeypatch):
    """This project's Inception, pytorch-fid's, and the latter's classifier layer."""
    import torch
    import torchvision
    from pytorch_fid import inception

    weights = {k: v for k, v in load_state_dict(INCEPTION).items() if not k.startswith("Aux")}
    if request.param == "torchvision":
        network = torchvision.models.inception_v3(aux_logits=False, init_weights=False)
        network.load_state_dict(weights)
        monkeypatch.setattr(inception, "_inception_v3", lambda **_: network)
        peer = inception.InceptionV3(use_fid_inception=False)
        return metrics.Inception(), peer.eval(), network.fc
    # pytorch-fid's file is not on the Hub, so these weights are saved in its layout and format.
    weights |= {
        "fc.weight": torch.cat([weights["fc.weight"]] * 2)[:1008],
        "fc.bias": torch.ones(1008),
    }
    torch.save(weights, tmp_path / "fid.pth", _use_new_zipfile_serialization=False)
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: weights)
    network = metrics.Inception(str(tmp_path / "fid.pth"))
    return network, inception.InceptionV3().eval(), lambda x: x @ weights["fc.weight"].T


def test_features_logits_and_fid_match_pytorch_fid(crops, inception_networks, monkeypatch):
    import torch
    from pytorch_fid.fid_score import calculate_frechet_distance
    from skimage import data

    network, peer, classify = inception_networks
    feature_sets, moments = [], []
    # The uncropped image is downscaled, and the crops are upscaled.
    for images in (list(crops[0]), [*crops[1], data.astronaut()]):
        with torch.no_grad():
            expected = torch.cat([peer(to_tensor([image]))[0].flatten(1) for image in images])
            expected_logits = classify(expected)
        features, logits = network(images)
        assert_rows_close(features, expected.numpy())
        assert_rows_close(logits, expected_logits.numpy())
        feature_sets.append(features)
        moments += [expected.numpy().mean(0), np.cov(expected.numpy().T)]
    # pytorch-fid passes `disp`, which SciPy has removed.
    monkeypatch.setattr("scipy.linalg.sqrtm", lambda x, disp: (sqrtm(x), None))
    fid = metrics.frechet_distance(*feature_sets)
    assert fid == pytest.approx(calculate_frechet_distance(*moments), rel=1e-3)


@pytest.mark.parametrize(("height", "input_size"), [(48, (112, 84)), (256, (224, 168))])
def test_dinov2_matches_transformers(crops, height, input_size):
    from transformers import AutoModel

    images = [Image.fromarray(crop).resize((height * 4 // 3, height)) for crop in crops[:, 3]]
    resized = np.array([image.resize(input_size, Image.BICUBIC) for image in images]) / 255
    normalized = np.float32(255 * (resized - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    expected = AutoModel.from_pretrained(DINOV2.removeprefix("hf://"))(to_tensor(normalized))
    assert_features_close(metrics.Dinov2()(np.array(images)), expected.pooler_output)


def test_siglip_matches_transformers_and_scores_shuffled_captions_lower():
    from skimage import data
    from transformers import AutoModel, AutoProcessor

    images = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    texts = [
        "A woman in a space-suit!",
        "a tabby  cat's face",
        "一杯 coffee, in a cup",
        "rocket " * 70,
    ]
    name, network = SIGLIP.removeprefix("hf://"), metrics.Siglip()
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    processor = AutoProcessor.from_pretrained(name, backend="pil")
    expected = AutoModel.from_pretrained(name)(**processor(text=texts, images=images, **options))
    assert_features_close(features := network(images), expected.vision_model_output.pooler_output)
    assert_features_close(network.embed_texts(texts), expected.text_model_output.pooler_output)

    aligned, shuffled = (
        TextAlignmentScorer(network, captions)(features)
        for captions in (texts, texts[1:] + texts[:1])
    )
    assert (aligned["siglip_retrieval"], shuffled["siglip_retrieval"]) == (1, 0)
    assert aligned["siglip_similarity"] > shuffled["siglip_similarity"] + 0.05


@pytest.mark.parametrize("shift", [0, 0.3, 1])
def test_precision_and_coverage_match_prdc(shift):
    from prdc import compute_prdc

    rng = np.random.default_rng(0)
    real = normalize_rows(rng.normal(size=(300, 16)))
    generated = normalize_rows(rng.normal(shift, 1, (150, 16)))
    scores, peer_scores = RealismScorer(real)(generated), compute_prdc(real, generated, nearest_k=5)
    expected = peer_scores["precision"], peer_scores["coverage"]
    assert metrics.precision_and_coverage(real, generated) == pytest.approx(expected)
    assert (scores["precision"], scores["coverage"]) == pytest.approx(expected)
