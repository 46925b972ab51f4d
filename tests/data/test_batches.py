import threading

import numpy as np
from PIL import ImageOps

import ufc_jax
from tests.helpers import RED, encode_image, make_noise_image, make_solid_png, write_files
from ufc_jax.data.batches import EpochShuffle, load_pixels
from ufc_jax.data.dataset import SHUFFLE_WINDOW_BYTES, Example, RowBlocks


def test_each_epoch_has_every_example_once_in_a_new_order():
    shuffle = EpochShuffle(seed=0, count=50, batch_size=15)
    epochs = np.concatenate([shuffle.get_batch_indices(step) for step in range(10)]).reshape(3, 50)
    assert (np.sort(epochs) == np.arange(50)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_batch_depends_only_on_seed_and_step():
    shuffle = EpochShuffle(1, 50, 8)
    batches = [shuffle.get_batch_indices(step).tolist() for step in range(20)]
    assert (
        EpochShuffle(1, 50, 8).get_batch_indices(13).tolist()
        == batches[13]
        != EpochShuffle(2, 50, 8).get_batch_indices(13).tolist()
    )


def test_batch_may_be_larger_than_the_data():
    assert np.bincount(EpochShuffle(0, 3, 12).get_batch_indices(5)).tolist() == [4, 4, 4]


def test_large_blocks_are_visited_one_window_at_a_time():
    blocks = RowBlocks(np.arange(4000) // 100, np.full(40, SHUFFLE_WINDOW_BYTES // 4))
    shuffle = EpochShuffle(0, 4000, 50, blocks)
    batches = np.stack([shuffle.get_batch_indices(step) for step in range(80)])
    assert sorted(batches.ravel()) == list(range(4000))
    block_counts = [len(set(batch // 100)) for batch in batches]
    assert np.median(block_counts) == max(block_counts) == 4


def test_reads_are_concurrent_regardless_of_core_count():
    barrier = threading.Barrier(40, timeout=60)
    example = Example("red", (), lambda: [barrier.wait(), make_solid_png("red")][1])
    assert (load_pixels([example] * 40, (4, 4), "crop") == RED).all()


def test_only_images_whose_captions_name_no_direction_are_mirrored(tmp_path):
    captions = "a bright hat", "a hat\nfacing LEFT", "右边的猫", "the rightmost dog", "a cleft rock"
    images = [make_noise_image(8, 8, seed) for seed in range(len(captions))]
    for i, (image, text) in enumerate(zip(images, captions, strict=True)):
        write_files(tmp_path, {f"train/{i}.png": encode_image(image), f"train/{i}.txt": text})
    dataset = ufc_jax.read_dataset(tmp_path).with_mirrored_copies()
    expected = np.array([*images, *(ImageOps.mirror(images[i]) for i in (0, 4))])
    np.testing.assert_array_equal(load_pixels([*dataset], (8, 8), "crop"), expected)
    np.testing.assert_array_equal(
        load_pixels(dataset.take([6, 0]), (8, 8), "crop"), expected[[6, 0]]
    )
    assert dataset[-1].is_mirrored and dataset[-1].captions == captions[-1:]
