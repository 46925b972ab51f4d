import numpy as np
import pytest

from tests.helpers import make_noise_image
from ufc_jax import metrics
from ufc_jax.metrics.features import compute_cached_features


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.usefixtures("hub", "small_metric_networks")
def test_mixed_sizes_and_a_partial_batch_are_extracted_and_cached():
    images = [np.asarray(make_noise_image(60, 40 + seed, seed)) for seed in range(14)]
    features, _ = compute_cached_features(inception := metrics.Inception(), "key", images)
    np.testing.assert_allclose(features[13], inception(images[13:])[0][0], atol=1e-4)
    np.testing.assert_array_equal(compute_cached_features(None, "key", images)[0], features)
    with pytest.raises(TypeError):  # other images miss the cache, so `None` is called
        compute_cached_features(None, "key", [images[5], *images[1:]])
