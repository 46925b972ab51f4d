"""Groups metrics into tables by topic, and merges and compares the tables of several models."""

from collections.abc import Mapping, Sequence

from ufc_jax.metrics.estimates import average_estimates, subtract_estimates
from ufc_jax.metrics.report import Metrics, Table

REAL_ROW, GUIDANCE_TABLE = "Real photos", "Guidance"
TOPIC_METRICS = {
    "Realism": ("dinov2_frechet", "dinov2_kernel", "precision", "coverage", "copies"),
    "Text": ("siglip_similarity", "siglip_retrieval"),
}

MetricTables = dict[str, Table]  # by title


def _select_columns(row: list[Metrics], keys: Sequence[str]) -> list[Metrics]:
    return [{key: metrics[key] for key in keys if key in metrics} for metrics in row]


def split_by_topic(tables: MetricTables) -> MetricTables:
    """Moves TOPIC_METRICS into tables of their own. The guidance table retains only those."""
    topic_keys = [key for keys in TOPIC_METRICS.values() for key in keys]

    def filter_row(title: str, row: list[Metrics]) -> list[Metrics]:
        other_keys = [key for key in row[0] if key not in topic_keys]
        return _select_columns(row, topic_keys if title == GUIDANCE_TABLE else other_keys)

    all_rows = {
        name: row
        for title, table in tables.items()
        if title != GUIDANCE_TABLE
        for name, row in table.items()
    }
    return {
        title: {name: filter_row(title, row) for name, row in table.items()}
        for title, table in tables.items()
    } | {
        topic: {name: _select_columns(row, keys) for name, row in all_rows.items()}
        for topic, keys in TOPIC_METRICS.items()
    }


def merge_tables(models: Mapping[str, MetricTables], baselines: Sequence[str]) -> MetricTables:
    """Merges the tables with the same title, and drops empty rows.

    With several models, row names get the model's label as a prefix. The rows named in `baselines`
    come last, and REAL_ROW appears once.
    """
    merged: MetricTables = {}
    for label, tables in models.items():
        for title, table in tables.items():
            for name, row in table.items():
                full_name = name if len(models) == 1 or name == REAL_ROW else f"{label}: {name}"
                if row[0]:
                    merged.setdefault(title, {}).setdefault(full_name, row)

    def get_sort_key(item: tuple[str, list[Metrics]]) -> tuple[bool, bool]:
        return item[0] == REAL_ROW, item[0].endswith(tuple(baselines))

    return {title: dict(sorted(table.items(), key=get_sort_key)) for title, table in merged.items()}


def _pair_rows(table: Table, reference: Table, baselines: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs the rows with equal names, or if only baselines have those, each table's last row."""
    names, reference_names = (
        [x for x in rows if x not in baselines] for rows in (table, reference)
    )
    pairs = [(name, name) for name in names if name in reference_names]
    pairs = pairs or [*zip(names[-1:], reference_names[-1:], strict=False)]
    return pairs + [(x, x) for x in baselines if x != REAL_ROW and x in table and x in reference]


def _compute_row_difference(a: list[Metrics], b: list[Metrics]) -> Metrics:
    return {
        key: subtract_estimates(*(average_estimates([x[key] for x in row]) for row in (a, b)))
        for key in a[0]
        if key in b[0]
    }


def compute_differences(
    models: Mapping[str, MetricTables], baselines: Sequence[str]
) -> MetricTables:
    """Returns the paired differences between each model and the first."""
    (reference_label, reference), *others = models.items()
    differences: MetricTables = {}
    for label, tables in others:
        for title, table in tables.items():
            for a, b in _pair_rows(table, reference.get(title, {}), baselines):
                if metrics := _compute_row_difference(table[a], reference[title][b]):
                    name = f"{label} - {reference_label}: {a if a == b else f'{a} - {b}'}"
                    differences.setdefault(title, {})[name] = [metrics]
    return differences
