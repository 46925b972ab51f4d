"""The peer for stage one: taming-transformers' networks, compiled, with channels last."""

import contextlib
import itertools

import torch
import torchvision
from pytorch_runtime import (
    DEVICE,
    DTYPE,
    ON_GPU,
    autocast,
    compile_static,
    make_job,
    sample_integers,
)
from taming.modules.diffusionmodules.model import Decoder, Encoder
from torch import Tensor, nn
from torch.nn import functional
from workloads import CODE_COUNT, CONFIG, GRID, Job, Size

SETTINGS, CODE_WIDTH = CONFIG.vqgan, CONFIG.vqgan.network.code_width
VGG_LEVELS = (0, 4, 9, 16, 23, 30)  # the boundaries of LPIPS's levels in torchvision's layers


def _to_device[T: nn.Module](module: T) -> T:
    return module.to(DEVICE, memory_format=torch.channels_last)


def _describe_architecture(size: Size) -> dict[str, object]:
    """The arguments of taming's `Encoder` and `Decoder`."""
    widths = size.vqgan_widths
    return {
        "ch": widths[0],
        "ch_mult": [width // widths[0] for width in widths],
        "num_res_blocks": size.vqgan_blocks,
        "attn_resolutions": GRID[:1],
        "resolution": size.image_shape[1],
        "in_channels": 3,
        "out_ch": 3,
        "z_channels": CODE_WIDTH,
        "double_z": False,
    }


def _make_decoder(size: Size) -> nn.Sequential:
    with contextlib.redirect_stdout(None):  # it prints its shape
        decoder = Decoder(**_describe_architecture(size))
    return _to_device(nn.Sequential(nn.Conv2d(CODE_WIDTH, CODE_WIDTH, 1), decoder))


def _make_discriminator() -> nn.Sequential:
    layers, input_width, s = [], 3, SETTINGS.discriminator
    for i in range(s.layers + 1):
        width = s.width * min(2**i, 8)
        layers.append(nn.Conv2d(input_width, width, 4, 2 if i < s.layers else 1, 1))
        layers += [nn.GroupNorm(32, width) if i else nn.Identity(), nn.LeakyReLU(0.2)]
        input_width = width
    return _to_device(nn.Sequential(*layers, nn.Conv2d(input_width, 1, 4, 1, 1)))


class Lpips(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        vgg = torchvision.models.vgg16().features
        self.levels = nn.ModuleList(vgg[a:b] for a, b in itertools.pairwise(VGG_LEVELS))
        self.heads = nn.ParameterList(torch.rand(level[-2].out_channels) for level in self.levels)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        distance = 0
        for level, head in zip(self.levels, self.heads, strict=True):
            a, b = level(a), level(b)
            difference = functional.normalize(a.float()) - functional.normalize(b.float())
            distance += (difference.square() * head[:, None, None]).sum(1).mean()
        return distance


def make_decode_job(size: Size) -> Job:
    decoder = _make_decoder(size).to(DTYPE).eval().requires_grad_(False)
    codes = sample_integers(CODE_COUNT, size.batch_size, *GRID)
    codebook = torch.randn(CODE_COUNT, CODE_WIDTH, device=DEVICE, dtype=DTYPE)

    @compile_static
    def decode_codes() -> Tensor:
        pixels = decoder(codebook[codes].permute(0, 3, 1, 2))
        return ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte()

    return make_job(decode_codes)


def make_vqgan_step_job(size: Size) -> Job:
    """With LPIPS, the discriminator's update and the adaptive weight, in one backward pass."""
    projection = nn.Conv2d(CODE_WIDTH, CODE_WIDTH, 1)
    encoder = _to_device(nn.Sequential(Encoder(**_describe_architecture(size)), projection))
    decoder, discriminator = _make_decoder(size), _make_discriminator()
    # The last layer is applied separately, since the adaptive weight needs its gradients alone.
    last_layer, decoder[1].conv_out = decoder[1].conv_out, nn.Identity()
    lpips = _to_device(Lpips()).requires_grad_(False)
    codebook = nn.Parameter(torch.randn(CODE_COUNT, CODE_WIDTH, device=DEVICE))
    autoencoder_weights = [codebook, *nn.ModuleList([encoder, decoder, last_layer]).parameters()]
    weight_groups = autoencoder_weights, [*discriminator.parameters()]
    optimizers = [torch.optim.AdamW(x, 1e-5, fused=True, capturable=ON_GPU) for x in weight_groups]
    images = sample_integers(256, *size.image_shape).byte()

    @compile_static
    def autoencode(real: Tensor) -> tuple[Tensor, Tensor]:
        latents = encoder(real).permute(0, 2, 3, 1).float()
        nearest = codebook[(codebook.square().sum(1) - 2 * latents @ codebook.T).argmin(-1)]
        loss = functional.mse_loss(nearest, latents.detach())
        loss += SETTINGS.commitment_weight * functional.mse_loss(latents, nearest.detach())
        return decoder((latents + (nearest - latents).detach()).permute(0, 3, 1, 2)), loss

    @compile_static
    def compute_reconstruction_loss(fake: Tensor, real: Tensor) -> Tensor:
        return (fake - real).abs().mean() + lpips(fake, real)

    discriminate = compile_static(discriminator)

    def train_step() -> Tensor:
        for optimizer in optimizers:
            optimizer.zero_grad()
        real = (images / 127.5 - 1).permute(0, 3, 1, 2)
        with autocast(cache_enabled=False):
            features, quantizer_loss = autoencode(real)
            fake = last_layer(features)
            losses = compute_reconstruction_loss(fake, real), -discriminate(fake).float().mean()
            hinge = (1 - discriminate(real).float()).relu().mean()
            hinge += (1 + discriminate(fake.detach()).float()).relu().mean()
        pixel_grads = [torch.autograd.grad(loss, fake)[0] for loss in losses]
        norms = [
            torch.autograd.grad(fake, last_layer.weight, grad, retain_graph=True)[0].norm()
            for grad in pixel_grads
        ]
        weight = SETTINGS.adversarial_weight * (norms[0] / (norms[1] + 1e-4)).clamp(max=1e4)
        total_grad = pixel_grads[0] + weight * pixel_grads[1]
        torch.autograd.backward([fake, quantizer_loss, hinge / 2], [total_grad, None, None])
        for weights, optimizer in zip(weight_groups, optimizers, strict=True):
            nn.utils.clip_grad_norm_(weights, SETTINGS.clip_norm)
            optimizer.step()
        return losses[0].detach()

    return make_job(train_step)
