"""The stage that validates, trains and loads the VQGAN."""

import dataclasses
import io
import os
from collections.abc import Iterator, Sequence
from functools import cached_property

import jax
import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ufc_jax.contracts.stage import StageSpec, describe_differences
from ufc_jax.data.batches import load_pixels, map_with_prefetch, split_into_chunks
from ufc_jax.data.dataset import Dataset, Example
from ufc_jax.data.token_cache import VERSION
from ufc_jax.errors import UserError, convert_io_errors
from ufc_jax.filesystem import PathLike
from ufc_jax.nets.weights import locate_file
from ufc_jax.settings.common import get_resize_options
from ufc_jax.storage.disk_cache import load_or_compute
from ufc_jax.storage.exports import EXPORT_CONFIG_FILE
from ufc_jax.storage.files import Record
from ufc_jax.storage.opening import is_workdir, open_run
from ufc_jax.storage.records import read_stage_record
from ufc_jax.storage.runs import Run
from ufc_jax.training.loop import Stage
from ufc_jax.training.programs import Program
from ufc_jax.vqgan.codec import Vqgan
from ufc_jax.vqgan.config import VqganConfig
from ufc_jax.vqgan.network import Autoencoder
from ufc_jax.vqgan.perceptual import make_perceptual_loss
from ufc_jax.vqgan.pretrained import import_vqgan
from ufc_jax.vqgan.settings import QUANTISERS, VqganDeclaration
from ufc_jax.vqgan.training import VqganTrainer

IMAGES_PER_CHUNK = 512  # the next chunk loads while the current one is encoded


class VqganStage(VqganDeclaration, StageSpec):
    """Trains or imports the VQGAN.

    Args:
        job: The training job that the stage belongs to.
    """

    title = "a VQGAN"
    usage = "vqgan = ufc_jax.load_vqgan(PATH)"

    @cached_property
    def origin_vqgan(self) -> Vqgan | None:
        """The VQGAN in `pretrained` or `init_from`, until this stage has a checkpoint."""
        is_needed = self.origin_path and self.is_new
        return load_vqgan(self.origin_path, self.s.pixel_range) if is_needed else None

    @cached_property
    def network_config(self) -> VqganConfig:
        """The architecture. A trained or `pretrained` VQGAN's overrides `vqgan.network`."""
        if record := read_stage_record(self.directory):
            return VqganConfig.from_settings(record["network"])
        if self.origin_vqgan and self.s.pretrained:
            return self.origin_vqgan.config
        return VqganConfig.from_settings(self.s.network)

    def check(self) -> Iterator[str]:
        if self.origin_vqgan:
            configs = vars(self.origin_vqgan.config), vars(self.network_config)
            yield from describe_differences(self.origin_path, *configs, "vqgan.network.")
            if self.s.pretrained:
                self.origin_vqgan.check_size(*get_resize_options(self.config.data)[0])
        if self.network_config.quantiser in QUANTISERS:
            yield from self.network_config.make_quantizer().check()
        self.network_config.get_grid_shape(*get_resize_options(self.config.data)[0])

    def fetch_pretrained(self) -> None:
        if self.steps:
            make_perceptual_loss(self.s)

    def program(self, config: ConfigDict) -> Program:
        return VqganTrainer.from_config(config).make_program(get_resize_options(config.data)[0])

    def record(self) -> Record:
        sources = {"origin": self.origin_vqgan.fingerprint} if self.origin_vqgan else {}
        return {"sources": sources, "network": dataclasses.asdict(self.network_config)}

    def load_initial_params(self) -> PyTree:
        return self.origin_vqgan and jax.device_get(self.origin_vqgan.params)

    def _load_images(self, examples: Sequence[Example]) -> np.ndarray:
        return load_pixels(examples, *get_resize_options(self.config.data))

    def build(self) -> Stage:
        trainer = VqganTrainer.from_config(self.config)
        datasets = map(self.job.get_split, ("train", "validation"))
        return trainer.make_stage(self._load_images, self.config.seed, *datasets)

    @classmethod
    def load(cls, run: Run) -> Vqgan:
        record, data = run.get_record(cls.name), run.config.data
        network = Autoencoder(VqganConfig.from_settings(record["network"]), run.config.precision)
        return Vqgan(network, run.params(cls.name), (data.width, data.height))

    @cached_property
    def trained(self) -> Vqgan:
        """The trained VQGAN, for the stages that run after this one."""
        return self.load(self.job.run)

    @property
    def codes_cache_key(self) -> object:
        """Everything besides the data that the encoded images depend on."""
        return self.trained.fingerprint, vars(self.network_config), self.config.precision

    def encode_images(self, dataset: Dataset, rows: slice) -> np.ndarray:
        """Returns the codes of `dataset[rows]`, through a disk cache that all runs share."""

        def serialize_codes() -> bytes:
            chunks = map_with_prefetch(
                self._load_images, split_into_chunks(dataset[rows], IMAGES_PER_CHUNK), depth=2
            )
            codes = np.concatenate([*map(self.trained.encode, chunks)])
            dtype = np.min_scalar_type(self.network_config.codes - 1)
            np.save(buffer := io.BytesIO(), codes.astype(dtype))
            return buffer.getvalue()

        device_kind = jax.devices()[0].device_kind  # rounding errors depend on it
        dependencies = VERSION, self.codes_cache_key, device_kind, self.config.deterministic
        cache_key = self.job.make_cache_key(dependencies, dataset[0].split, rows.start, rows.stop)
        return np.load(io.BytesIO(load_or_compute(cache_key, serialize_codes)))


def _is_export(path: PathLike) -> bool:
    """A diffusers model has a config.json too, but without a "stages" key."""
    try:
        config = locate_file(os.fspath(path), EXPORT_CONFIG_FILE)
        return config.name == EXPORT_CONFIG_FILE and b'"stages"' in config.read_bytes()
    except UserError:
        return False


@convert_io_errors()
def load_vqgan(path: PathLike, pixel_range: str = "") -> Vqgan:
    """Loads a VQGAN from a model of this package, taming-transformers or diffusers.

    Args:
        path: A workdir, an export, a taming-transformers checkpoint or a diffusers `VQModel`
            directory. It may be an `hf://` address.
        pixel_range: "-1,1" or "0,1": the pixel range that imported weights expect. The default is
            "0,1" for aMUSEd, and otherwise "-1,1".

    Returns:
        The VQGAN, with `encode` and `decode` methods.

    Raises:
        UserError: If `path` holds no supported VQGAN, or `pixel_range` is invalid.
    """
    if is_workdir(path) or _is_export(path):
        (run := open_run(path)).warn_if_unfinished(VqganStage.name)
        return VqganStage.load(run)
    return import_vqgan(os.fspath(path), pixel_range)
