"""Serializes the edge counts of VICTR's graphs."""

from pathlib import Path

from ufc_jax.storage.files import Record, compute_fingerprint, read_record
from ufc_jax.victr.graphs import GRAPH_NAMES, Edge, EdgeCounts


def compute_graphs_fingerprint(counts: dict[str, EdgeCounts]) -> str:
    return compute_fingerprint([sorted(counts[name].items()) for name in GRAPH_NAMES])


def make_graph_record(counts: dict[str, EdgeCounts], min_caption_count: int) -> Record:
    """Keys each edge by its two nodes, joined with tabs, which no parsed word contains."""
    graphs: Record = {
        name: {"\t".join((*a, *b)): count for (a, b), count in sorted(counts[name].items())}
        for name in GRAPH_NAMES
    }
    return graphs | {"min_caption_count": min_caption_count}


def read_min_caption_count(path: Path) -> int:
    """Returns the threshold that the graphs were built with. Earlier releases dropped no node."""
    return read_record(path).get("min_caption_count", 1)


def _parse_edge(key: str) -> Edge:
    source_kind, source_word, target_kind, target_word = key.split("\t")
    return (source_kind, source_word), (target_kind, target_word)


def read_counts(path: Path) -> dict[str, EdgeCounts]:
    record = read_record(path)
    return {
        name: EdgeCounts({_parse_edge(key): count for key, count in record[name].items()})
        for name in GRAPH_NAMES
    }
