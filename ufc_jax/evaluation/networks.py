"""Loads the metrics' pretrained networks, and extracts their features from examples."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ufc_jax.console import make_progress_bar
from ufc_jax.data.dataset import Example
from ufc_jax.data.images import Size
from ufc_jax.metrics.features import Dinov2, Images, Inception, Siglip, compute_cached_features
from ufc_jax.metrics.pairs import load_lpips_on_devices
from ufc_jax.parallel.batched_inference import concatenate_batches

log = logging.getLogger(__name__)

DISABLED = "none"  # as the source of DINOv2 or SigLIP

LoadImagesFn = Callable[[Sequence[Example]], Images]


class MetricNetworks:
    """Loads every network up front, so that a bad source fails before any image is generated."""

    def __init__(self, inception: str, vgg: str, dinov2: str, siglip: str, size: Size) -> None:
        self.inception, self.vgg = Inception(inception), vgg
        self.dinov2 = None if dinov2 == DISABLED else Dinov2(dinov2, size)
        self.siglip = None if siglip == DISABLED else Siglip(siglip)
        load_lpips_on_devices(vgg)

    def describe_networks(self) -> dict[str, object]:
        """Returns the entries of `Report.method` that identify the networks."""
        entries = {
            "fid_network": self.inception.name,
            "lpips_network": f"LPIPS 0.1 on {self.vgg}",
            "realism_network": self.dinov2 and self.dinov2.name,
            "text_network": self.siglip and f"{self.siglip.name}. It reads English best.",
        }
        return {key: name for key, name in entries.items() if name}


def extract_features(
    network: Inception | Dinov2 | Siglip,
    examples: Sequence[Example],
    load_images: LoadImagesFn,
    chunk_size: int = 256,
    use_cache: bool = True,
) -> Any:
    """Loads and processes `chunk_size` examples at a time. Each chunk is an entry of the cache."""
    log.info("%s on %s images...", label := type(network).__name__, f"{len(examples):,}")
    key = network.fingerprint, network.name
    extract = partial(compute_cached_features, network, key) if use_cache else network
    starts = make_progress_bar(range(0, len(examples), chunk_size), label, leave=False)
    return concatenate_batches(extract(load_images(examples[i : i + chunk_size])) for i in starts)
