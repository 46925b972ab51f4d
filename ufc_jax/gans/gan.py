"""A generator together with the frozen networks that compute its inputs."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.gans.attngan import AttnGanGenerator
from ufc_jax.gans.damsm import Damsm
from ufc_jax.gans.matcher import DamsmMatcher
from ufc_jax.gans.stackgan import StageOneGenerator, StageTwoGenerator
from ufc_jax.nets.layers import to_bytes
from ufc_jax.parallel.batched_inference import iterate_batched
from ufc_jax.storage.files import compute_weights_fingerprint
from ufc_jax.victr.embedding import EmbeddingTables, Victr, look_up
from ufc_jax.victr.nodes import get_generator_tables, look_up_nodes

DEVICE_BATCH_PIXELS = 2**19

GanGenerator = StageOneGenerator | StageTwoGenerator | AttnGanGenerator


class FrozenWeights(NamedTuple):
    damsm: PyTree
    victr_tables: EmbeddingTables | None
    stage_one: PyTree  # stage I's variables, for StackGAN's stage II


class UpstreamModels(NamedTuple):
    """The trained networks of the earlier GAN stages."""

    damsm: DamsmMatcher
    stage_one: PyTree

    @property
    def fingerprints(self) -> dict[str, str]:
        stage_one = {"first": compute_weights_fingerprint(self.stage_one)} if self.stage_one else {}
        return {"damsm": self.damsm.fingerprint} | stage_one

    def get_frozen_weights(self, victr: Victr | None, node_count: int) -> FrozenWeights:
        return FrozenWeights(
            self.damsm.params, get_generator_tables(victr, node_count), self.stage_one
        )


@dataclasses.dataclass(frozen=True)
class Gan:
    generator: GanGenerator
    damsm: Damsm
    node_count: int = 0  # the scene graph nodes that are appended to the words

    def compute_inputs(
        self, frozen: FrozenWeights, tokens: TokenBatch, keys: PRNGKeyArray
    ) -> tuple[PyTree, ...]:
        """Returns the generator's arguments: the text features, `keys`, and any stage I images."""
        text = self.damsm.bind({"params": frozen.damsm}).encode_text(tokens)
        if (tables := frozen.victr_tables) and self.node_count:
            text = text._replace(nodes=look_up_nodes(tables, tokens.scene, self.node_count))
        elif tables:
            text = text._replace(objects=look_up(tables, tokens.scene))
        if frozen.stage_one is None:
            return text, keys
        stage_one = StageOneGenerator(self.generator.config).bind(frozen.stage_one)
        return text, keys, stage_one(text, keys).images[0]


@partial(jax.jit, static_argnums=(0, 1))
def generate_batch(
    gan: Gan,
    all_stages: bool,
    variables: PyTree,
    frozen: FrozenWeights,
    batch: tuple[TokenBatch, Array],
) -> tuple[list[Array], list[Array]]:
    tokens, key_data = batch
    inputs = gan.compute_inputs(frozen, tokens, jax.random.wrap_key_data(key_data))
    output = gan.generator.bind(variables)(*inputs)
    images = [*map(to_bytes, output.images)]
    return (images, output.attention) if all_stages else (images[-1:], [])


def generate_in_batches(
    gan: Gan,
    variables: PyTree,
    frozen: FrozenWeights,
    tokens: TokenBatch,
    keys: np.ndarray,
    all_stages: bool = False,
) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
    """Yields each batch's uint8 images and attention weights, as lists over the stages.

    Without `all_stages`, the first list has only the final stage, and the second is empty.
    """
    width, height = gan.generator.config.size
    generate = partial(generate_batch, gan, all_stages, variables, frozen)
    return iterate_batched(generate, (tokens, keys), DEVICE_BATCH_PIXELS // (width * height))
