"""The peer's side of against_pytorch.py."""

import resource
from functools import partial

import pytorch_transformer
import pytorch_vqgan
import torch
from pytorch_runtime import DEVICE, DTYPE, ON_GPU

JOB_FACTORIES = {
    "pnag": pytorch_transformer.make_pnag_job,
    "guided": pytorch_transformer.make_guided_job,
    "fast": partial(pytorch_transformer.make_guided_job, iterations=3, min_p=0.0),
    "autoregressive": pytorch_transformer.make_autoregressive_job,
    "decode": pytorch_vqgan.make_decode_job,
    "vqgan_step": pytorch_vqgan.make_vqgan_step_job,
    "train_step": pytorch_transformer.make_train_step_job,
}


def describe_versions() -> str:
    return f"PyTorch {torch.__version__}, in {DTYPE} on {DEVICE}"


def get_peak_memory() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
