"""Times DINOv2 and SigLIP against transformers in PyTorch, from uint8 images or texts.

python benchmarks/features.py    # needs the `peers` extra
"""

import json
import statistics
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoTokenizer

from ufc_jax import metrics
from ufc_jax.memory import keep_freed_memory
from ufc_jax.settings.common import DINOV2, SIGLIP

TURN_COUNT, BATCH_SIZE = 3, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def run_peer(network: Callable, images: np.ndarray, size: tuple[int, int]) -> None:
    large = np.stack([Image.fromarray(x).resize(size, Image.Resampling.BICUBIC) for x in images])
    for batch in torch.from_numpy(large).split(BATCH_SIZE):
        network(batch.to(DEVICE).permute(0, 3, 1, 2) / 127.5 - 1).pooler_output.cpu()


def main() -> None:
    rng, names = np.random.default_rng(0), [x.removeprefix("hf://") for x in (DINOV2, SIGLIP)]
    small, large = (
        rng.integers(256, size=x, dtype="u1") for x in [(256, 64, 48, 3), (32, 256, 256, 3)]
    )
    texts = [f"a photo of {i} red shirts" for i in range(64)]
    dinov2, siglip, tokenizer = (
        metrics.Dinov2(),
        metrics.Siglip(),
        AutoTokenizer.from_pretrained(names[1]),
    )
    peer_dinov2, peer_siglip = (AutoModel.from_pretrained(name).to(DEVICE) for name in names)

    @torch.inference_mode()
    def encode_peer_texts() -> None:
        for ids in tokenizer(texts, padding="max_length", return_tensors="pt").input_ids.split(
            BATCH_SIZE
        ):
            peer_siglip.text_model(ids.to(DEVICE)).pooler_output.cpu()

    workloads = {
        "dinov2_84x112": (small, dinov2, lambda: run_peer(peer_dinov2, small, (84, 112))),
        "dinov2_224": (large, dinov2, lambda: run_peer(peer_dinov2, large, (224, 224))),
        "siglip_images": (
            large,
            siglip,
            lambda: run_peer(peer_siglip.vision_model, large, (224, 224)),
        ),
        "siglip_texts": (texts, siglip.embed_texts, encode_peer_texts),
    }
    for name, (items, encode, encode_with_peer) in workloads.items():
        jobs = partial(encode, items), encode_with_peer
        turns = [[timeit.timeit(job, number=1) for job in jobs] for _ in range(TURN_COUNT + 1)]
        seconds, peer_seconds = (statistics.median(x[1:]) for x in zip(*turns, strict=True))
        results = {"items_per_second": len(items) / seconds, "ratio": peer_seconds / seconds}
        print(json.dumps({name: {k: round(x, 2) for k, x in results.items()}}), flush=True)


if __name__ == "__main__":
    keep_freed_memory()
    main()
