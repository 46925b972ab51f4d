import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ufc_jax.errors import UserError
from ufc_jax.nets.lpips import HEADS_PATH, compute_lpips, load_lpips

VGG16 = [64, 64, "pool", 128, 128, "pool", *[256] * 3, "pool", *([512] * 3 + ["pool"]) * 2]


def make_random_vgg(rng):
    weights, index, fan_in = {}, 0, 3
    for width in VGG16:
        if width != "pool":
            kernel = rng.standard_normal((width, fan_in, 3, 3), np.float32) * (4.5 * fan_in) ** -0.5
            weights[f"features.{index}.weight"], fan_in = kernel, width
            weights[f"features.{index}.bias"] = 0.1 * rng.standard_normal(width, np.float32)
        index += 1 if width == "pool" else 2
    return weights


def compute_reference_features(weights, image):
    """Yields the normalized features of torchvision's VGG16 for one image, channels first."""
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    x, index = (((image + 1) / 2 - mean) / std).transpose(2, 0, 1), 0
    for width in VGG16:
        if width == "pool":
            yield x / np.linalg.norm(x, axis=0)
            h, w = x.shape[1] // 2, x.shape[2] // 2
            x = x[:, : 2 * h, : 2 * w].reshape(len(x), h, 2, w, 2).max((2, 4))
        else:
            padded = np.pad(x, [(0, 0), (1, 1), (1, 1)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
            x = np.tensordot(weights[f"features.{index}.weight"], windows, ([1, 2, 3], [0, 3, 4]))
            x = np.maximum(x + weights[f"features.{index}.bias"][:, None, None], 0)
        index += 1 if width == "pool" else 2


def test_lpips_matches_a_numpy_implementation(tmp_path):
    rng, heads = np.random.default_rng(0), load_file(HEADS_PATH)
    save_file(weights := make_random_vgg(rng), tmp_path / "model.safetensors")
    a, b = rng.uniform(-1, 1, (2, 32, 36, 3)).astype(np.float32)
    pairs = zip(*(compute_reference_features(weights, image) for image in (a, b)), strict=True)
    expected = sum(
        np.tensordot(heads[str(level)], (x - y) ** 2, 1).mean()
        for level, (x, y) in enumerate(pairs)
    )
    levels = load_lpips(str(tmp_path))
    actual = jax.jit(compute_lpips, static_argnums=3)(levels, a[None], b[None], "float32")
    np.testing.assert_allclose(actual, [expected], rtol=1e-3)


def test_weights_of_another_network_are_rejected(tmp_path):
    save_file({"x": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="not a VGG16"):
        load_lpips(str(tmp_path))
