"""The adversarial training step, which all the generators share."""

import dataclasses
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from einops import reduce
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.data.batches import make_blank_pixels
from ufc_jax.data.dataset import select_evenly_spaced
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.gans.damsm import compute_damsm_losses
from ufc_jax.gans.discriminators import (
    MultiScaleDiscriminator,
    compute_discriminator_loss,
    compute_generator_loss,
)
from ufc_jax.gans.gan import FrozenWeights, Gan, generate_in_batches
from ufc_jax.gans.layers import FeatureMap
from ufc_jax.gans.text_features import TextFeatures
from ufc_jax.nets.inception import InceptionWeights
from ufc_jax.nets.layers import to_unit_range
from ufc_jax.parallel.batched_inference import concatenate_batches, make_example_keys
from ufc_jax.parallel.sharding import all_gather_params, constrain_batch_sharding
from ufc_jax.settings.rules import select_dataclass_fields
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.text.dataset import ImageTextBatch, ImageTextDataset
from ufc_jax.training.loop import Stage, StageEvalResult
from ufc_jax.training.losses import ExtraLossFn
from ufc_jax.training.mixed_precision import cast_sharded_kernels
from ufc_jax.training.optimizers import apply_gradients, make_optimizer
from ufc_jax.training.programs import Program, Scalars
from ufc_jax.victr.embedding import SCENE_LENGTH
from ufc_jax.visualization.image_grid import tile_images

EVAL_CAPTION_COUNT, EVAL_SAMPLES_PER_CAPTION = 12, 3
# The checkpoint keys of the discriminator's variables and optimizer state, in the state's `aux`.
DISCRIMINATOR_KEY, DISCRIMINATOR_OPT_STATE_KEY = "critics", "critic_optimiser"


def _downsample_images(images: FeatureMap, factor: int) -> FeatureMap:
    return reduce(images, "n (h p) (w q) c -> n h w c", "mean", p=factor, q=factor)


@dataclasses.dataclass(frozen=True, eq=False)
class GanTrainer:
    """The state's `params` include the generator's batch statistics, so the EMA averages both."""

    stage_config: ConfigDict  # the stage's config section
    gan: Gan
    text_length: int
    damsm_gammas: tuple[float, float, float]
    extra_loss_fn: ExtraLossFn

    @cached_property
    def discriminator(self) -> MultiScaleDiscriminator:
        generator = self.gan.generator
        fields = select_dataclass_fields(MultiScaleDiscriminator, self.stage_config.discriminator)
        return MultiScaleDiscriminator(generator.config, generator.discriminator_spec, **fields)

    def _select_discriminator_inputs(self, images: list[FeatureMap]) -> list[FeatureMap]:
        """Drops the frozen stage I's images from the output of StackGAN's stage II."""
        return images[-len(self.discriminator.spec.scales) :]

    def _make_blank_tokens(self, count: int) -> TokenBatch:
        scene_length = SCENE_LENGTH if self.stage_config.victr else 0
        return TokenBatch.make_absent(
            count, 0, self.text_length, scene_length, self.gan.damsm.text_width
        )

    def init_state(self, frozen: FrozenWeights, key: PRNGKeyArray) -> TrainState:
        tokens = self._make_blank_tokens(1)
        abstract_inputs = jax.eval_shape(self.gan.compute_inputs, frozen, tokens, key[None])
        inputs = jax.tree.map(jnp.zeros_like, abstract_inputs)
        generator_key, discriminator_key = jax.random.split(key)
        output, variables = self.gan.generator.init_with_output(generator_key, *inputs)
        images = self._select_discriminator_inputs(output.images)
        discriminator_variables = self.discriminator.init(discriminator_key, images, inputs[0])
        optimizer = make_optimizer(self.stage_config)
        aux = {
            DISCRIMINATOR_KEY: discriminator_variables,
            DISCRIMINATOR_OPT_STATE_KEY: optimizer.init(discriminator_variables["params"]),
        }
        return TrainState(jnp.zeros((), int), variables, optimizer.init(variables["params"]), aux)

    def _gather_variables(self, variables: PyTree) -> PyTree:
        """All-gathers `variables`, after casting the kernels to the activations' dtype."""
        return all_gather_params(cast_sharded_kernels(variables, self.gan.generator.config.dtype))

    def _apply_discriminator(
        self, variables: PyTree, images: list[FeatureMap], text: TextFeatures
    ) -> PyTree:
        """Returns the logits at each scale, and the updated batch statistics."""
        return self.discriminator.apply(
            self._gather_variables(variables), images, text, mutable="batch_stats"
        )

    def _update_discriminator(
        self,
        aux: PyTree,
        batch: ImageTextBatch,
        fake_images: list[FeatureMap],
        text: TextFeatures,
        learning_rate: Array,
    ) -> tuple[PyTree, Array]:
        """Returns the new `aux` and the discriminator loss."""
        variables, token_ids = aux[DISCRIMINATOR_KEY], batch.tokens.text
        is_mismatched = (token_ids != jnp.roll(token_ids, 1, axis=0)).any(1)

        def compute_loss(params: PyTree) -> tuple[Array, PyTree]:
            real_images = [
                _downsample_images(to_unit_range(batch.pictures), 4 >> scale)
                for scale in self.discriminator.spec.scales
            ]
            apply = partial(self._apply_discriminator, variables | {"params": params}, text=text)
            real_logits, batch_stats = apply(real_images)
            pairs = zip(real_logits, apply(fake_images)[0], strict=True)
            losses = [compute_discriminator_loss(real, fake, is_mismatched) for real, fake in pairs]
            return jnp.stack(losses).sum(), batch_stats

        params, opt_state = variables["params"], aux[DISCRIMINATOR_OPT_STATE_KEY]
        (loss, batch_stats), grads = jax.value_and_grad(compute_loss, has_aux=True)(params)
        params, opt_state = apply_gradients(
            self.stage_config, learning_rate, params, grads, opt_state
        )
        variables = {"params": params, **batch_stats}
        return {DISCRIMINATOR_KEY: variables, DISCRIMINATOR_OPT_STATE_KEY: opt_state}, loss

    def train_step(
        self,
        frozen: FrozenWeights,
        inception: InceptionWeights,
        state: TrainState,
        batch: ImageTextBatch,
        key: Array,
        learning_rate: Array,
    ) -> tuple[TrainState, Scalars]:
        """Updates the discriminator, then the generator. Both use one generator forward pass."""
        stage_config, generator = self.stage_config, self.gan.generator.clone(training=True)
        keys = constrain_batch_sharding(jax.random.split(key, len(batch.pictures)))
        inputs = self.gan.compute_inputs(frozen, batch.tokens, keys)
        text: TextFeatures = inputs[0]

        def apply_generator(params: PyTree) -> PyTree:
            variables = self._gather_variables(state.params | {"params": params})
            output, batch_stats = generator.apply(variables, *inputs, mutable="batch_stats")
            return (output.images, output.kl), batch_stats

        params = state.params["params"]
        (images, kl), generator_vjp, batch_stats = jax.vjp(apply_generator, params, has_aux=True)
        aux, discriminator_loss = self._update_discriminator(
            state.aux, batch, self._select_discriminator_inputs(images), text, learning_rate
        )

        def compute_loss(images: list[FeatureMap], kl: Array) -> tuple[Array, Scalars]:
            logits, _ = self._apply_discriminator(
                aux[DISCRIMINATOR_KEY], self._select_discriminator_inputs(images), text
            )
            adversarial_loss = jnp.stack([*map(compute_generator_loss, logits)]).sum()
            loss, damsm_losses = adversarial_loss + stage_config.divergence_weight * kl, {}
            if stage_config.consistency_weight:
                target = jax.lax.stop_gradient(images[0])
                downsampled = _downsample_images(images[-1], images[-1].shape[1] // target.shape[1])
                loss += stage_config.consistency_weight * jnp.square(downsampled - target).mean()
            if stage_config.damsm_weight:
                image = self.gan.damsm.bind({"params": frozen.damsm}).encode_image(
                    images[-1], inception
                )
                damsm_losses = compute_damsm_losses(
                    text, image, batch.tokens.text, self.damsm_gammas
                )
                loss += stage_config.damsm_weight * sum(damsm_losses.values())
            extra_loss, extra_metrics = self.extra_loss_fn(
                real=to_unit_range(batch.pictures), fake=images[-1], text=text
            )
            loss += extra_loss
            metrics = {"loss": loss, "adversarial": adversarial_loss, "kl": kl}
            return loss, damsm_losses | extra_metrics | metrics

        output_grads, metrics = jax.grad(compute_loss, (0, 1), has_aux=True)(images, kl)
        params, opt_state = apply_gradients(
            stage_config, learning_rate, params, generator_vjp(output_grads)[0], state.opt_state
        )
        new_state = TrainState(state.step + 1, {"params": params, **batch_stats}, opt_state, aux)
        return new_state, metrics | {"discriminator": discriminator_loss}

    def make_program(self, frozen: FrozenWeights, inception: InceptionWeights) -> Program:
        images = make_blank_pixels(self.stage_config.batch_size, self.gan.generator.config.size)
        return Program(
            partial(self.init_state, frozen),
            Partial(self.train_step, frozen, inception),
            ImageTextBatch(images, self._make_blank_tokens(self.stage_config.batch_size)),
        )

    def make_stage(
        self,
        frozen: FrozenWeights,
        inception: InceptionWeights,
        seed: int,
        train: ImageTextDataset,
        validation: ImageTextDataset,
    ) -> Stage:
        def generate_images(variables: PyTree, count: int, repeat_count: int = 1) -> np.ndarray:
            examples = validation or train
            indices = select_evenly_spaced(range(len(examples)), count) * repeat_count
            tokens, keys = examples.tokens.read_batch(indices), make_example_keys(0, len(indices))
            (images,), _ = concatenate_batches(
                generate_in_batches(self.gan, variables, frozen, tokens, keys)
            )
            return images

        def make_sample_grid(variables: PyTree) -> StageEvalResult:
            images = generate_images(variables, EVAL_CAPTION_COUNT, EVAL_SAMPLES_PER_CAPTION)
            return StageEvalResult({}, tile_images(np.split(images, EVAL_SAMPLES_PER_CAPTION)))

        init, step, _ = self.make_program(frozen, inception)
        read_batch = train.batches(seed, self.stage_config.batch_size)
        return Stage(init, step, read_batch, make_sample_grid, generate_images, loss_may_grow=True)
