import numpy as np
import pytest

from ufc_jax.data import token_cache

CODES = np.arange(40).reshape(10, 2, 2)
CAPTIONS = [[[i], [i, 7, 7]] for i in range(9)] + [[]]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(token_cache, "SHARD_SIZE", 4)


def test_batch_pairs_codes_with_any_of_their_captions(tmp_path):
    token_cache.write_cache(
        tmp_path, 10, lambda rows: token_cache.EncodedExamples(CODES[rows], CAPTIONS[rows])
    )
    tokens = token_cache.TokenCache(tmp_path, text_length=2)
    codes, text, *_ = tokens.make_batch_function(seed=0, batch_size=200)(3, slice(None))
    pairs = {
        (int(row[0]) // 4, *caption) for row, caption in zip(codes, text.tolist(), strict=True)
    }
    assert pairs == {(i, i, second) for i in range(9) for second in (-1, 7)} | {(9, -1, -1)}
    assert tokens.count_truncated_captions() == 9
    np.testing.assert_array_equal(
        tokens.make_batch_function(0, 200)(3, slice(50, 60)).text, text[50:60]
    )


def test_writing_resumes_at_the_missing_shard(tmp_path):
    requested = []

    def encode_shard(rows):
        requested.append(rows.start)
        if requested == [0, 4]:
            raise KeyboardInterrupt
        return token_cache.EncodedExamples(CODES[rows], CAPTIONS[rows])

    with pytest.raises(KeyboardInterrupt):
        token_cache.write_cache(tmp_path, 10, encode_shard)
    assert not token_cache.is_cache_complete(tmp_path)
    token_cache.write_cache(tmp_path, 10, encode_shard)
    assert requested == [0, 4, 4, 8]
    assert (
        token_cache.TokenCache(tmp_path, 2).read_batch(range(10)).codes.tolist()
        == CODES.reshape(10, 4).tolist()
    )


@pytest.mark.parametrize("max_code", [255, 65_535, 65_536, 2**18])
def test_codes_of_any_size_round_trip(tmp_path, max_code):
    codes = np.int32(max_code - CODES)
    token_cache.write_cache(
        tmp_path, 10, lambda rows: token_cache.EncodedExamples(codes[rows], CAPTIONS[rows])
    )
    assert (
        token_cache.TokenCache(tmp_path, 2).read_batch(range(10)).codes.tolist()
        == codes.reshape(10, 4).tolist()
    )
