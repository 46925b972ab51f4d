"""The two-layer graph convolutional network of Kipf and Welling (2017), on one-hot nodes."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from ufc_jax.victr.classes import SUPER_CLASSES
from ufc_jax.victr.geometry import POSITIONS
from ufc_jax.victr.graphs import Adjacency

HIDDEN_WIDTHS = {"basic": 200} | dict.fromkeys(POSITIONS, 50)


def propagate_features(adjacency: Adjacency, x: Float[Array, "nodes d"]) -> Float[Array, "nodes d"]:
    """Computes the sparse product `adjacency @ x`."""
    messages = adjacency.values[:, None] * x[adjacency.columns]
    return jax.ops.segment_sum(messages, adjacency.rows, len(x), indices_are_sorted=True)


class Gcn(nn.Module):
    node_count: int
    width: int
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self, adjacency: Adjacency
    ) -> tuple[Float[Array, "nodes width"], Float[Array, "nodes c"]]:
        """Returns each node's embedding, which is the hidden layer, and its super-class logits."""
        init = nn.initializers.glorot_uniform()
        input_weights = self.param("first", init, (self.node_count, self.width))
        output_weights = self.param("second", init, (self.width, len(SUPER_CLASSES)))
        # Dropping a node's entire input forces the network to classify it by its neighbors.
        inputs = nn.Dropout(self.dropout, broadcast_dims=(1,), deterministic=False)(input_weights)
        hidden = nn.relu(propagate_features(adjacency, inputs))
        return hidden, propagate_features(adjacency, hidden @ output_weights)
