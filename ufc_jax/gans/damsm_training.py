"""Trains DAMSM on real image-caption pairs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.data.batches import make_blank_pixels
from ufc_jax.data.dataset import select_evenly_spaced
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.gans.damsm import Damsm, ImageFeatures, compute_damsm_losses
from ufc_jax.gans.inception_cache import ROW_DTYPE, split_cached_rows
from ufc_jax.nets.inception import InceptionWeights
from ufc_jax.nets.layers import to_unit_range
from ufc_jax.text.dataset import ImageTextBatch, ImageTextDataset
from ufc_jax.training.loop import Stage, StageEvalResult
from ufc_jax.training.losses import ExtraLossFn, minimise
from ufc_jax.training.programs import Program, Scalars

MAX_EVAL_BATCHES = 12


@dataclasses.dataclass(frozen=True, eq=False)
class DamsmTrainer:
    stage_config: ConfigDict  # the `damsm` section
    network: Damsm
    text_length: int
    extra_loss_fn: ExtraLossFn

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        features = jax.tree.map(jnp.float32, split_cached_rows(np.zeros(1, ROW_DTYPE)))
        images = jnp.zeros((1, 16, 16, 3)) if self.network.image_encoder == "small" else features
        tokens = TokenBatch.make_absent(1, 0, 1, text_width=self.network.text_width)
        return self.network.init(key, tokens, images, {})["params"]

    def compute_loss(
        self,
        params: PyTree,
        inception: InceptionWeights,
        batch: ImageTextBatch,
        dropout_key: PRNGKeyArray | None,
    ) -> tuple[Array, Scalars]:
        images, tokens = batch
        images = images if isinstance(images, ImageFeatures) else to_unit_range(images)
        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        text, image = self.network.bind({"params": params}, rngs=rngs)(tokens, images, inception)
        losses = compute_damsm_losses(text, image, tokens.text, self.stage_config.gammas)
        extra_loss, metrics = self.extra_loss_fn(text=text, image=image, params=params)
        loss = losses["word_loss"] + losses["sentence_loss"] + extra_loss
        return loss, losses | metrics | {"loss": loss}

    def make_program(self, inception: InceptionWeights) -> Program:
        """`inception` is empty with cached features, and with the small image encoder."""
        batch_size, network = self.stage_config.batch_size, self.network
        images: PyTree = make_blank_pixels(batch_size, network.size)
        if network.image_encoder == "inception" and not inception:
            images = split_cached_rows(np.zeros(batch_size, ROW_DTYPE))
        tokens = TokenBatch.make_absent(
            batch_size, 0, self.text_length, text_width=network.text_width
        )
        init, step = minimise(self.stage_config, self.init_params, self.compute_loss, inception)
        return Program(init, step, ImageTextBatch(images, tokens))

    def make_stage(
        self,
        inception: InceptionWeights,
        seed: int,
        train: ImageTextDataset,
        validation: ImageTextDataset,
    ) -> Stage:
        batch_size, compute_loss = self.stage_config.batch_size, jax.jit(self.compute_loss)

        def evaluate_params(params: PyTree) -> StageEvalResult:
            # Partial batches are dropped, because a contrastive loss depends on the batch size.
            batch_count = min(len(validation) // batch_size, MAX_EVAL_BATCHES)
            indices = select_evenly_spaced(range(len(validation)), batch_count * batch_size)
            batches = (
                validation.read_examples(indices[i::batch_count]) for i in range(batch_count)
            )
            metrics = [compute_loss(params, inception, batch, None)[1] for batch in batches]
            return StageEvalResult(
                jax.tree.map(lambda *x: np.mean(x), *metrics) if metrics else {}, None
            )

        init, step, _ = self.make_program(inception)
        return Stage(init, step, train.batches(seed, batch_size), evaluate_params)
