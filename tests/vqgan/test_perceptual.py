import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import ufc_jax
from ufc_jax.nets.resnet import compute_resnet_features, load_resnet, make_zero_resnet
from ufc_jax.vqgan.perceptual import compute_resnet_loss


def test_resnet_loss_is_per_example_and_cycles_through_shifts():
    rng = np.random.default_rng(0)
    resnet = jax.tree.map(
        lambda x: 0.05 * rng.standard_normal(x.shape, "float32"), make_zero_resnet()
    )
    real, fake = rng.uniform(-1, 1, (2, 3, 16, 16, 3)).astype("float32")
    fake[0] = real[0]
    compute_loss = jax.jit(lambda weights, *args: compute_resnet_loss(weights, *args, "float32"))
    losses = np.array([compute_loss(resnet, step, fake, real) for step in range(17)])
    assert np.all(losses[:, 0] == 0) and len({*losses[:, 1]}) == 16
    np.testing.assert_allclose(
        compute_loss(resnet, 0, fake[::-1], real[::-1]), losses[0, ::-1], 1e-5
    )


def test_other_architecture_is_rejected(tmp_path):
    save_file({"conv1.weight": np.zeros((64, 3, 3, 3), "float32")}, tmp_path / "model.safetensors")
    with pytest.raises(ufc_jax.UserError, match="not a ResNet-18"):
        load_resnet(str(tmp_path))


@pytest.fixture(scope="module")
def torch_resnet(tmp_path_factory):
    import torch
    import torchvision

    torch.manual_seed(0)
    network, directory = torchvision.models.resnet18(), tmp_path_factory.mktemp("resnet")
    for name, value in network.state_dict().items():
        if value.ndim == 1:  # a new batch norm is the identity
            value.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    save_file(
        {k: x.numpy() for k, x in network.state_dict().items()}, directory / "model.safetensors"
    )
    return network.eval().requires_grad_(False), str(directory)


@pytest.mark.peers
@pytest.mark.parametrize("size", [(64, 48), (21, 34)])
def test_resnet_features_match_torchvision(torch_resnet, size):
    import torch

    (network, directory), pixels = (
        torch_resnet,
        np.random.default_rng(0).random((2, *size, 3), "float32"),
    )
    x = torch.from_numpy((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    expected = [network.bn1(network.conv1(x.permute(0, 3, 1, 2))).relu()]
    expected.append(network.layer1(network.maxpool(expected[-1])))
    expected.append(network.layer2(expected[-1]))
    expected.append(network.layer3(expected[-1]))
    actual = jax.jit(compute_resnet_features, static_argnums=2)(
        load_resnet(directory), 2 * pixels - 1, "float32"
    )
    for features, torch_features in zip(actual, expected, strict=True):
        np.testing.assert_allclose(features, torch_features.permute(0, 2, 3, 1), atol=1e-3)
