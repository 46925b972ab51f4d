"""The peer for stage two: a plain PyTorch transformer with SDPA, and the same algorithms."""

import math
from functools import partial

import torch
from pytorch_runtime import (
    DEVICE,
    DTYPE,
    ON_GPU,
    autocast,
    compile_static,
    make_job,
    sample_integers,
)
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import (
    CAPTION_LENGTH,
    CODE_COUNT,
    CONFIG,
    PROMPT_LENGTH,
    SPECIAL_TOKEN_COUNT,
    TARGET_LENGTH,
    Job,
    Size,
)

NETWORK, MASK = CONFIG.ufc_bert.network, CODE_COUNT
CONTROL_LENGTH = PROMPT_LENGTH + SPECIAL_TOKEN_COUNT
PADDED_CONTROL_LENGTH = 96  # in training: about 3% of examples would need more
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

prefer_cudnn = partial(sdpa_kernel, [*BACKENDS, SDPBackend.MATH], set_priority=True)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(NETWORK.dropout)

    def forward(
        self, x: Tensor, update: Tensor, visible: Tensor | None, cache: tuple | None = None
    ) -> tuple[Tensor, Tensor]:
        """The previous block's `update` is added here, so that the addition fuses with the norm."""
        x = x + self.dropout(update)
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, NETWORK.heads, -1))
        q, k, v = (y.transpose(1, 2) for y in qkv.unbind(2))
        if cache:
            keys, values, positions = cache
            k, v = keys.index_copy_(2, positions, k), values.index_copy_(2, positions, v)
        attended = functional.scaled_dot_product_attention(q, k, v, visible)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x, self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(CODE_COUNT + CONFIG.text.vocabulary, size.width)
        self.positions = nn.Embedding(TARGET_LENGTH + PADDED_CONTROL_LENGTH, size.width)
        blocks = (compile_static(Block(size.width)) for _ in range(size.layers))
        self.blocks, self.norm = nn.ModuleList(blocks), nn.LayerNorm(size.width)
        self.codes, self.estimators = nn.Linear(size.width, CODE_COUNT), nn.Linear(size.width, 2)

    def run_blocks(
        self, tokens: Tensor, positions: Tensor, visible: Tensor | None, caches: list | None = None
    ) -> Tensor:
        x = self.tokens(tokens).to(DTYPE)
        update = self.positions(positions).to(DTYPE).expand_as(x).contiguous()
        with prefer_cudnn():
            for i, block in enumerate(self.blocks):
                x, update = block(x, update, visible, caches and (*caches[i], positions))
        return self.norm(x + update)

    def forward(
        self, target: Tensor, controls: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the target's features, and the logits of relevance and fidelity."""
        tokens = torch.cat([target, controls], 1)
        positions = torch.arange(tokens.shape[1], device=DEVICE)
        visible = None if lengths is None else positions < TARGET_LENGTH + lengths.view(-1, 1, 1, 1)
        x = self.run_blocks(tokens, positions, visible)
        estimates = self.estimators(x[:, TARGET_LENGTH : TARGET_LENGTH + 2])
        return x[:, :TARGET_LENGTH], estimates.diagonal(dim1=1, dim2=2)


def _make_inference_model(size: Size) -> Transformer:
    with DEVICE:
        return Transformer(size).to(DTYPE).eval().requires_grad_(False)


def _add_gumbel_noise(logits: Tensor) -> Tensor:
    return logits - (-torch.rand_like(logits).log()).log()


@compile_static
def _sample_codes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and their log probabilities."""
    log_probs = logits.float().log_softmax(-1)
    codes = _add_gumbel_noise(log_probs).argmax(-1)
    return codes, log_probs.gather(-1, codes[..., None])[..., 0]


@compile_static
def _sample_with_guidance(logits: Tensor, min_p: float) -> Tensor:
    conditional, unconditional = logits.float().chunk(2)
    plausible = (conditional - conditional.amax(-1, keepdim=True)).exp() >= min_p
    guided = (conditional + 1.5 * (conditional - unconditional)) / 0.7
    return _add_gumbel_noise(guided.where(plausible, -math.inf)).argmax(-1)


def make_pnag_job(size: Size) -> Job:
    model, count, s = _make_inference_model(size), size.batch_size, CONFIG.sampler
    controls = sample_integers(CODE_COUNT, count, CONTROL_LENGTH)
    examples = torch.arange(count, device=DEVICE)

    def generate_codes() -> Tensor:
        inputs = torch.full((count, 1, TARGET_LENGTH), MASK, device=DEVICE)
        y = torch.zeros(count, TARGET_LENGTH, device=DEVICE)
        for t in range(1, s.iterations + 1):
            repeated = controls[:, None].expand(-1, inputs.shape[1], -1).flatten(0, 1)
            outputs = model(inputs.flatten(0, 1), repeated)
            x, estimates = (output.unflatten(0, (count, -1)) for output in outputs)
            best = examples, estimates.sigmoid().mean(-1).argmax(1)
            sampled, log_probs = _sample_codes(model.codes(x[best]))
            masked = (chosen := inputs[best]) == MASK
            codes, y = sampled.where(masked, chosen), log_probs.where(masked, y)
            ratio = s.first_ratio + t / (s.iterations - 1) * (s.last_ratio - s.first_ratio)
            noisy = _add_gumbel_noise(y[:, None].expand(-1, s.candidates, -1))
            remasked = noisy.topk(math.ceil(TARGET_LENGTH * ratio), largest=False, sorted=False)
            inputs = codes[:, None].expand_as(noisy).scatter(2, remasked.indices, MASK)
        return codes

    return make_job(generate_codes)


def make_guided_job(size: Size, iterations: int = 8, min_p: float = 0.1) -> Job:
    """Samples in a random order. Guidance's two passes are one batch."""
    model, count = _make_inference_model(size), size.batch_size
    # SDPA's fused kernels need a mask whose length is a multiple of 8.
    controls = sample_integers(CODE_COUNT, 2 * count, CONTROL_LENGTH + -CONTROL_LENGTH % 8)
    lengths = torch.tensor(count * [CONTROL_LENGTH] + count * [SPECIAL_TOKEN_COUNT], device=DEVICE)

    def generate_codes() -> Tensor:
        codes = torch.full((count, TARGET_LENGTH), MASK, device=DEVICE)
        for indices in torch.rand(codes.shape, device=DEVICE).argsort().chunk(iterations, 1):
            x, _ = model(codes.repeat(2, 1), controls, lengths)
            logits = model.codes(x.take_along_dim(indices.repeat(2, 1)[..., None], 1))
            codes = codes.scatter(1, indices, _sample_with_guidance(logits, min_p))
        return codes

    return make_job(generate_codes)


def make_autoregressive_job(size: Size) -> Job:
    """With a static cache of keys and values, so that one CUDA graph serves for every token."""
    model, count = _make_inference_model(size), size.batch_size
    prompt = sample_integers(CODE_COUNT, count, CONTROL_LENGTH)
    length = CONTROL_LENGTH + TARGET_LENGTH
    positions = torch.arange(length + -length % 8, device=DEVICE)
    shape = count, NETWORK.heads, len(positions), size.width // NETWORK.heads
    caches = [[torch.zeros(shape, dtype=DTYPE, device=DEVICE) for _ in "kv"] for _ in model.blocks]
    sequence, position = positions.repeat(count, 1), positions[:1].clone()

    def sample_next(tokens: Tensor, indices: Tensor) -> Tensor:
        x = model.run_blocks(tokens, indices, positions <= indices[None, None, :, None], caches)
        position.copy_(indices[-1:] + 1)
        sequence.index_copy_(1, position, _sample_codes(model.codes(x[:, -1:]))[0])
        return position

    read_prompt = make_job(lambda: sample_next(prompt, positions[:CONTROL_LENGTH]))
    extend = make_job(lambda: sample_next(sequence.index_select(1, position), position.clone()))

    def generate_codes() -> Tensor:
        read_prompt()
        for _ in range(TARGET_LENGTH - 1):
            extend()
        return sequence.cpu()

    return generate_codes


def make_train_step_job(size: Size) -> Job:
    s, microbatch_count = CONFIG.ufc_bert, size.microbatch_count
    with DEVICE:
        model = Transformer(size).train()
    weights = [*model.parameters()]
    average = [x.detach().clone() for x in weights]
    optimizer = torch.optim.AdamW(weights, s.learning_rate, s.betas, fused=True, capturable=ON_GPU)
    real_count = size.batch_size // microbatch_count
    row_count = (size.batch_size + 2 * size.negative_count) // microbatch_count
    controls = sample_integers(CODE_COUNT, row_count, PADDED_CONTROL_LENGTH)
    lengths = SPECIAL_TOKEN_COUNT + sample_integers(4 * CAPTION_LENGTH, row_count)
    codes = sample_integers(CODE_COUNT, row_count, TARGET_LENGTH)
    labels = sample_integers(2, row_count, 2).float()

    @compile_static
    def compute_loss(x: Tensor, estimates: Tensor, mask: Tensor) -> Tensor:
        expected = codes.masked_fill(~mask, -100)[:real_count].flatten()
        loss = functional.cross_entropy(model.codes(x[:real_count]).flatten(0, 1), expected)
        return loss + functional.binary_cross_entropy_with_logits(estimates, labels)

    def train_step() -> Tensor:
        optimizer.zero_grad()
        for _ in range(microbatch_count):
            mask = torch.rand(codes.shape, device=DEVICE) < 0.5
            with autocast(cache_enabled=False):
                loss = compute_loss(*model(codes.masked_fill(mask, MASK), controls, lengths), mask)
            (loss / microbatch_count).backward()
        nn.utils.clip_grad_norm_(weights, s.clip_norm)
        optimizer.step()
        torch.optim.swa_utils.get_ema_multi_avg_fn()(average, weights, 0)
        return loss.detach()

    return make_job(train_step)
