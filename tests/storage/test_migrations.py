import jax
import numpy as np
import pytest

from ufc_jax.storage.checkpoints import TrainState, restore_checkpoint
from ufc_jax.storage.migrations import migrate_settings
from ufc_jax.storage.saving import CheckpointSaver


def test_legacy_values_are_added_only_to_stored_sections():
    settings = {"vqgan.perceptual": "resnet", "dmgan.victr": True, "attngan.victr": False}
    additions = {"vqgan.network.encoder": "convolutions", "dmgan.victr_nodes": 0}
    assert migrate_settings(settings) == settings | additions


@pytest.mark.parametrize("has_ema", [False, True])
def test_restore_ignores_differences_in_none_entries(tmp_path, has_ema):
    def make_state(unused_field):
        params, momentum, codes, ema = (np.full(2, value, np.float32) for value in range(4))
        aux = {"bank": {"codes": codes, unused_field: None}}
        ema = {"w": ema} if has_ema else None
        return jax.device_put(TrainState(np.int32(1), {"w": params}, (momentum,), aux, ema))

    with CheckpointSaver(tmp_path) as saver:
        saver.save(1, make_state("scene"))
    expected = make_state("guide")
    actual = restore_checkpoint(tmp_path, 1, jax.tree.map(lambda array: array * 0, expected))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
