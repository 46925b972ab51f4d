"""How the PyTorch peers run: the device, the faster dtype, `torch.compile` and CUDA graphs."""

import os
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from workloads import Job

from ufc_jax.host import detect_accelerator

DEVICE = torch.device("cuda" if detect_accelerator() == "GPU" else "cpu")  # the same as ours
ON_GPU = DEVICE.type == "cuda"

torch.set_num_threads(os.process_cpu_count())  # as many as XLA takes
torch.backends.cudnn.benchmark = True
torch._dynamo.config.recompile_limit = 64


def _time_matmul(dtype: torch.dtype) -> float:
    matrix = torch.randn(512, 512, dtype=dtype)
    return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))


DTYPE = torch.bfloat16 if ON_GPU else min((torch.bfloat16, torch.float32), key=_time_matmul)

autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, torch.bfloat16 == DTYPE)
compile_static = partial(torch.compile, dynamic=False)


def make_job(function: Callable[[], Tensor]) -> Job:
    """On a GPU, all of `function` is captured as one CUDA graph, which the job replays."""
    if not ON_GPU:
        return function
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay_graph() -> Tensor:
        graph.replay()
        return result.cpu()

    replay_graph.function = function  # its closure owns the weights that the graph reads
    return replay_graph


def sample_integers(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, device=DEVICE)
