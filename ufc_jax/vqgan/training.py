"""Trains the VQGAN with L1, perceptual and adversarial losses, balanced by the adaptive weight."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.data.batches import EpochShuffle, make_blank_pixels
from ufc_jax.data.dataset import Dataset, Example, select_evenly_spaced
from ufc_jax.metrics.pairs import MAX_PSNR, psnr
from ufc_jax.nets.layers import to_unit_range
from ufc_jax.parallel.mesh import MESH_AXES
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.gradient_accumulation import accumulate_gradients
from ufc_jax.training.loop import Stage, StageEvalResult
from ufc_jax.training.losses import ExtraLossFn, compute_extra_losses
from ufc_jax.training.optimizers import apply_gradients, make_optimizer
from ufc_jax.training.programs import Program, Scalars
from ufc_jax.training.schedule import get_start_step
from ufc_jax.visualization.image_grid import tile_images
from ufc_jax.vqgan.codec import Vqgan
from ufc_jax.vqgan.config import Pixels, VqganConfig
from ufc_jax.vqgan.network import Autoencoder, PatchDiscriminator
from ufc_jax.vqgan.perceptual import make_perceptual_loss
from ufc_jax.vqgan.quantiser import INITIAL_USAGE

# The checkpoint keys of the discriminator's parameters and optimizer state, in the state's `aux`.
DISCRIMINATOR_KEY, DISCRIMINATOR_OPT_STATE_KEY = "critic", "critic_optimiser"


@dataclasses.dataclass(frozen=True, eq=False)
class VqganTrainer:
    stage_config: ConfigDict  # the `vqgan` section
    network: Autoencoder
    discriminator: PatchDiscriminator
    extra_loss_fn: ExtraLossFn

    @classmethod
    def from_config(cls, config: ConfigDict) -> VqganTrainer:
        stage_config, dtype = config.vqgan, config.precision
        return cls(
            stage_config,
            Autoencoder(
                VqganConfig.from_settings(stage_config.network), dtype, bool(stage_config.remat)
            ),
            PatchDiscriminator(
                stage_config.discriminator.width, stage_config.discriminator.layers, dtype
            ),
            partial(compute_extra_losses, config, "vqgan"),
        )

    def init_state(self, key: PRNGKeyArray) -> TrainState:
        config, optimizer = self.network.config, make_optimizer(self.stage_config)
        pixels = jnp.zeros((1, config.stride, config.stride, 3))
        params = self.network.init(key, pixels)["params"]
        discriminator_params = self.discriminator.init(key, pixels)["params"]
        aux = {
            DISCRIMINATOR_KEY: discriminator_params,
            DISCRIMINATOR_OPT_STATE_KEY: optimizer.init(discriminator_params),
            "usage": jnp.full(config.codes, INITIAL_USAGE, jnp.float32),
        }
        return TrainState(jnp.zeros((), int), params, optimizer.init(params), aux)

    def _compute_logits(self, discriminator_params: PyTree, pixels: Pixels) -> Array:
        return self.discriminator.bind({"params": discriminator_params})(pixels)

    def compute_gradients(
        self,
        is_adversarial: bool,
        replicated_inputs: tuple[PyTree, PyTree, Partial | None, Array],
        images: Array,
    ) -> tuple[PyTree, PyTree]:
        """Returns (grads, discriminator grads, metrics) and (latents, codes), on one device."""
        stage_config, real = self.stage_config, to_unit_range(images)
        params, discriminator_params, compute_perceptual_loss, step = replicated_inputs

        def apply_autoencoder(params: PyTree) -> tuple[PyTree, PyTree]:
            """Also computes the auxiliary losses, which the adaptive weight ignores."""
            fake, quantized = self.network.bind({"params": params})(real)
            extra_loss, metrics = self.extra_loss_fn(
                real=real, fake=fake, quantised=quantized, params=params
            )
            metrics["quantiser"] = jnp.asarray(
                quantized.codebook_loss + stage_config.commitment_weight * quantized.commitment_loss
            )
            return (fake, metrics["quantiser"] + extra_loss), (quantized, metrics)

        (fake, auxiliary_loss), autoencoder_vjp, (quantized, metrics) = jax.vjp(
            apply_autoencoder, params, has_aux=True
        )

        def compute_reconstruction_loss(fake: Pixels) -> tuple[Array, Scalars]:
            terms = {"l1": jnp.abs(fake - real).mean(), "l2": jnp.square(fake - real).mean()}
            loss = terms["l1"] + stage_config.l2_weight * terms["l2"]
            if compute_perceptual_loss:
                distances = compute_perceptual_loss(step, fake, real, self.network.dtype)
                terms["perceptual"] = distances.mean()
                loss += stage_config.perceptual_weight * terms["perceptual"]
            return loss, terms | {"loss": loss + auxiliary_loss}

        def compute_hinge_loss(params: PyTree) -> Array:
            real_logits, fake_logits = (self._compute_logits(params, x) for x in (real, fake))
            return (jax.nn.relu(1 - real_logits).mean() + jax.nn.relu(1 + fake_logits).mean()) / 2

        def compute_last_layer_grad_norm(pixel_grads: Pixels) -> Array:
            grad = autoencoder_vjp((pixel_grads, 0.0))[0]["decoder"]["last"]["kernel"]
            return jnp.linalg.norm(jax.lax.pmean(grad, MESH_AXES))

        pixel_grads, terms = jax.grad(compute_reconstruction_loss, has_aux=True)(fake)
        metrics |= terms
        discriminator_grads = None
        if is_adversarial:
            metrics["adversarial"], adversarial_grads = jax.value_and_grad(
                lambda x: -self._compute_logits(discriminator_params, x).mean()
            )(fake)
            # Equation 7 of Esser et al. equalizes both losses' gradient norms at the last layer.
            reconstruction_norm = compute_last_layer_grad_norm(pixel_grads)
            adversarial_norm = compute_last_layer_grad_norm(adversarial_grads)
            adaptive_weight = jnp.minimum(reconstruction_norm / (adversarial_norm + 1e-4), 1e4)
            pixel_grads += stage_config.adversarial_weight * adaptive_weight * adversarial_grads
            loss, discriminator_grads = jax.value_and_grad(compute_hinge_loss)(discriminator_params)
            metrics |= {"discriminator": loss, "adaptive_weight": adaptive_weight}
        (grads,) = autoencoder_vjp((pixel_grads, 1.0))
        return (grads, discriminator_grads, metrics), (quantized.latents, quantized.codes)

    def train_step(
        self,
        is_adversarial: bool,
        perceptual: Partial | None,
        state: TrainState,
        images: Array,
        key: Array,
        learning_rate: Array,
    ) -> tuple[TrainState, Scalars]:
        """Updates the autoencoder and, if `is_adversarial`, the discriminator."""
        stage_config, config, aux = self.stage_config, self.network.config, dict(state.aux)
        apply_updates = partial(apply_gradients, stage_config, learning_rate)
        (grads, discriminator_grads, metrics), (latents, codes) = accumulate_gradients(
            partial(self.compute_gradients, is_adversarial),
            (state.params, aux[DISCRIMINATOR_KEY], perceptual, state.step),
            images,
            stage_config.accumulate or 1,
        )
        params, opt_state = apply_updates(state.params, grads, state.opt_state)
        if is_adversarial:
            aux[DISCRIMINATOR_KEY], aux[DISCRIMINATOR_OPT_STATE_KEY] = apply_updates(
                aux[DISCRIMINATOR_KEY], discriminator_grads, aux[DISCRIMINATOR_OPT_STATE_KEY]
            )
        codes = codes.ravel()
        if stage_config.init_from:  # a stage two model may depend on the codes, so none is reset
            aux["usage"] = jnp.ones_like(aux["usage"])
        if "quantiser" in params:
            params["quantiser"], aux["usage"] = config.make_quantizer().after_step(
                key, params["quantiser"], aux["usage"], latents.reshape(len(codes), -1), codes
            )
        metrics["batch_code_usage"] = (jnp.bincount(codes, length=config.codes) > 0).mean()
        return TrainState(state.step + 1, params, opt_state, aux), metrics

    def _make_step_selector(self, perceptual: Partial | None) -> Callable[[int], Partial]:
        """Returns a function from a step number to `train_step` with that step's active losses."""
        stage_config = self.stage_config

        @cache  # the training loop compiles each distinct object
        def bind_step(is_adversarial: bool, is_perceptual: bool) -> Partial:
            train_step = partial(self.train_step, is_adversarial)
            return Partial(train_step, perceptual if is_perceptual else None)

        def select_step(step: int) -> Partial:
            adversarial_start = get_start_step(stage_config, stage_config.adversarial_start)
            perceptual_start = get_start_step(stage_config, stage_config.perceptual_start)
            return bind_step(
                stage_config.adversarial_weight > 0 and step >= adversarial_start,
                bool(perceptual) and step >= perceptual_start,
            )

        return select_step

    def make_program(self, image_size: tuple[int, int]) -> Program:
        select_step = self._make_step_selector(
            make_perceptual_loss(self.stage_config, abstract_weights=True)
        )
        batch = make_blank_pixels(self.stage_config.batch_size, image_size)
        return Program(self.init_state, select_step(self.stage_config.steps - 1), batch)

    def make_stage(
        self,
        load_images: Callable[[list[Example]], np.ndarray],
        seed: int,
        train: Dataset,
        validation: Dataset,
    ) -> Stage:
        batch_size = self.stage_config.batch_size
        shuffle = EpochShuffle(seed, len(train), batch_size, train.get_blocks())

        def read_batch(step: int, batch_indices: np.ndarray) -> np.ndarray:
            return load_images(train.take(shuffle.get_batch_indices(step)[batch_indices]))

        def evaluate_params(params: PyTree) -> StageEvalResult:
            vqgan = Vqgan(self.network, params)
            images = load_images(
                select_evenly_spaced(validation or train, min(512, 32 * batch_size))
            )
            reconstructions = vqgan.decode(codes := vqgan.encode(images))
            metrics = {
                "psnr": np.minimum(psnr(images, reconstructions), MAX_PSNR).mean(),
                "code_usage": len(np.unique(codes)) / self.network.config.codes,
            }
            samples = tile_images([select_evenly_spaced(x, 12) for x in (images, reconstructions)])
            return StageEvalResult(metrics if validation else {}, samples)

        def reconstruct_images(params: PyTree, count: int) -> np.ndarray:
            vqgan = Vqgan(self.network, params)
            return vqgan.decode(vqgan.encode(load_images(select_evenly_spaced(validation, count))))

        select_step = self._make_step_selector(make_perceptual_loss(self.stage_config))
        return Stage(self.init_state, select_step, read_batch, evaluate_params, reconstruct_images)
