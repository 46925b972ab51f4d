"""The evaluation task that measures the VQGAN's reconstructions of real images."""

from collections.abc import Sequence

import numpy as np

from ufc_jax.contracts.eval_task import EvalTask, GeneratedBatch
from ufc_jax.vqgan.codec import Vqgan


class ReconstructionTask(EvalTask):
    is_random = False

    def __init__(self, vqgan: Vqgan) -> None:
        self.vqgan, self.is_code_used = vqgan, np.zeros(vqgan.config.codes, bool)

    def generate_batch(
        self, captions: Sequence[str], real_images: np.ndarray, seed: int
    ) -> GeneratedBatch:
        self.is_code_used[codes := self.vqgan.encode(real_images)] = True
        return self.vqgan.decode(codes), {}

    def compute_totals(self) -> dict[str, float]:
        return {"code_usage": float(self.is_code_used.mean())}
