"""Keeps words from a single caption out of the exports of graphs that retain every word.

The GCN parameters are indexed by node, so those nodes cannot be removed. They are renamed instead.
"""

from collections import Counter
from collections.abc import Iterable

from ufc_jax.errors import UserError
from ufc_jax.victr.graphs import Edge, EdgeCounts, Node, index_nodes, iter_edges
from ufc_jax.victr.scene import Scene


def _compute_degrees(edges: Iterable[Edge]) -> Counter[Node]:
    return Counter(node for edge in edges for node in edge)


def redact_rare_nodes(
    counts: dict[str, EdgeCounts], scenes: Iterable[Scene]
) -> dict[str, EdgeCounts]:
    """Renames each node of `counts` whose degree one of the parsed `scenes` could account for."""
    degrees, max_scene_degrees = _compute_degrees(counts["basic"].elements()), Counter[Node]()
    for scene in scenes:
        scene_degrees = _compute_degrees(edge for _, edge in iter_edges(scene))
        for node, degree in scene_degrees.items():
            max_scene_degrees[node] = max(max_scene_degrees[node], degree)
    if degrees.keys() - max_scene_degrees.keys():
        raise UserError(
            "The VICTR graphs may contain words from single captions, and the run's scenes/"
            " directory lacks the parsed captions to find them with. Restore it, or export with"
            " include_rare_words=True."
        )
    renamed, last_retained = {}, dict[str, str]()
    for (kind, word), index in index_nodes(counts["basic"]).items():
        if degrees[kind, word] > max_scene_degrees[kind, word]:
            last_retained[kind] = word
        else:  # the placeholder has the same sort position, so every node keeps its index
            renamed[kind, word] = kind, f"{last_retained.get(kind, '')}\0{index:08}"
    return {
        name: EdgeCounts({(renamed.get(a, a), renamed.get(b, b)): n for (a, b), n in edges.items()})
        for name, edges in counts.items()
    }
