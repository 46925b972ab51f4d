"""The settings of the whole run, and those that stages have in common. See docs/config.md."""

from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from ufc_jax.settings.registry import Registry
from ufc_jax.settings.rules import (
    Setting,
    at_least,
    mark_mutable,
    non_negative,
    one_of,
    positive,
    private_path,
    registry_key,
    tuple_of,
    unit_interval,
)

DEFAULT_HELD_OUT_FRACTION = 0.05
# The version of the rules that turn files into examples. A run keeps the one that it started with.
READER_VERSION, LEGACY_READER_VERSION = 2, 1
SKETCH = "sketch"  # the value of `data.guide` that derives the guide from each image
VGG = "hf://timm/vgg16.tv_in1k"
DINOV2 = "hf://facebook/dinov2-small"
SIGLIP = "hf://google/siglip-base-patch16-224"
INCEPTION = "hf://timm/inception_v3.tv_in1k"


def _is_encoding(name: str) -> bool:
    try:
        return "a".encode(name or "ascii") is not None
    except LookupError:
        return False


RUN_SETTINGS: dict[str, Any] = {
    "seed": non_negative(0),
    "precision": one_of("bfloat16", "float32"),
    "deterministic": mark_mutable(False),
    "fsdp": mark_mutable(non_negative(0)),
    "sheet_captions": mark_mutable(()),
    "measuring": mark_mutable(
        {
            "pictures": at_least(2, 256),
            "dinov2": private_path(DINOV2),
            "siglip": private_path(SIGLIP),
        }
    ),
    "data": {
        "width": positive(256),
        "height": positive(256),
        "fit": one_of("crop", "pad"),
        "guide": "",
        "mirror": False,
        # These are mutable because the data's fingerprint detects any change in what they select.
        "path": mark_mutable(private_path()),
        "image_column": mark_mutable(""),
        "caption_column": mark_mutable(""),
        "ignore": mark_mutable(private_path()),
        "unmatched": mark_mutable(one_of("refuse", "skip", "keep")),
        "encoding": mark_mutable(Setting("", "the name of a text encoding", _is_encoding)),
        "held_out": mark_mutable(unit_interval(DEFAULT_HELD_OUT_FRACTION)),
        "max_unreadable": mark_mutable(unit_interval(0.1)),
        "reader_version": mark_mutable(
            Setting(READER_VERSION, "1 or 2", lambda version: version in (1, 2))
        ),
    },
}
# If these are unset, the memory planner chooses them.
MEMORY_SETTINGS = mark_mutable({"accumulate": positive(int), "remat": Setting(bool)})

# A loss takes the config and a stage's outputs. It returns a scalar, or a dict of scalars to log
# in which "loss" is the term to add.
LOSSES = Registry[Callable[[ConfigDict, Any], Any]]("loss", {})
EXTRA_LOSS_SETTINGS = {"extra_losses": registry_key(LOSSES, ())}

METRIC_NAMES = (
    "dinov2_kernel",
    "dinov2_frechet",
    "precision",
    "coverage",
    "siglip_similarity",
    "siglip_retrieval",
)
# For stages that can generate images during training.
METRIC_SETTINGS = mark_mutable(
    {
        "measures": Setting(
            (), f"names from {METRIC_NAMES}", lambda names: {*names} <= {*METRIC_NAMES}
        ),
        "best_by": one_of("loss", *METRIC_NAMES),
    }
)


def make_loop_settings(
    steps: int,
    learning_rate: float,
    log_every: int = 100,
    review_every: int = 5_000,
    checkpoint_every: int = 2_000,
) -> dict[str, Any]:
    """Declares the settings that the training loop reads from every stage, with these defaults."""
    return {
        "steps": mark_mutable(positive(steps)),
        "learning_rate": positive(learning_rate),
        "log_every": mark_mutable(positive(log_every)),
        "review_every": mark_mutable(non_negative(review_every)),
        "checkpoint_every": mark_mutable(positive(checkpoint_every)),
    }


def training_settings(
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    warmup_steps: int = 0,
    decay_share: float = 0.2,
    betas: tuple[float, float] = (0.9, 0.98),
    weight_decay: float = 0.0,
    clip_norm: float = 1.0,
) -> dict[str, Any]:
    """Declares the settings of a stage that trains on batches. The arguments are their defaults.

    Args:
        steps: The number of training steps.
        batch_size: The number of examples per step, over all devices.
        learning_rate: The peak learning rate.
        warmup_steps: The number of steps over which the learning rate rises to its peak.
        decay_share: The final fraction of the steps, over which the learning rate falls to zero.
        betas: Adam's decay rates for the first and second moments.
        weight_decay: The weight decay of kernels.
        clip_norm: The global norm to which gradients are clipped.

    Returns:
        A dict for the stage's `settings`. It also declares `optimiser`, `init_from`, `log_every`,
        `review_every` and `checkpoint_every`.
    """
    return make_loop_settings(steps, learning_rate) | {
        "init_from": private_path(),
        "batch_size": positive(batch_size),
        "optimiser": one_of("adamw", "muon"),
        "warmup_steps": non_negative(warmup_steps),
        "decay_share": unit_interval(decay_share),
        "betas": tuple_of(betas, unit_interval(0), count=2),
        "weight_decay": non_negative(weight_decay),
        "clip_norm": positive(clip_norm),
    }


def get_resize_options(data: ConfigDict) -> tuple[tuple[int, int], str]:
    """Returns the (width, height) that images are resized to, and the resize mode."""
    return (data.width, data.height), data.fit
