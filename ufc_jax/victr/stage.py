"""The stage that counts VICTR's graphs and trains its GCNs."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ufc_jax.contracts.stage import StageSpec
from ufc_jax.data.annotations import AnnotatedImage, read_annotations
from ufc_jax.errors import UserError, convert_io_errors
from ufc_jax.filesystem import PathLike, to_path
from ufc_jax.storage.files import Record, compute_fingerprint, serialize_record, write_record
from ufc_jax.storage.opening import is_workdir, open_run
from ufc_jax.storage.runs import Run
from ufc_jax.training.loop import Stage
from ufc_jax.victr.embedding import Victr
from ufc_jax.victr.geometry import POSITIONS
from ufc_jax.victr.graph_file import (
    compute_graphs_fingerprint,
    make_graph_record,
    read_counts,
    read_min_caption_count,
)
from ufc_jax.victr.graphs import EdgeCounts, count_edges, index_nodes
from ufc_jax.victr.redaction import redact_rare_nodes
from ufc_jax.victr.scene import Scene
from ufc_jax.victr.scene_cache import iter_cached_scenes, parse_with_cache
from ufc_jax.victr.settings import VictrDeclaration
from ufc_jax.victr.training import build_gcn_stage

log = logging.getLogger(__name__)

GRAPHS_FILENAME, SCENE_CACHE_DIRNAME = "graphs.json", "scenes"


def count_graphs(
    images: Sequence[AnnotatedImage], cache_directory: Path, min_caption_count: int = 1
) -> dict[str, EdgeCounts]:
    """Counts the edges of the seven graphs, and caches the parsed captions on disk."""
    rejected_count, caption_count = 0, sum(len(image.captions) for image in images)

    def replace_rejected(scenes: list[Scene | None]) -> list[Scene]:
        nonlocal rejected_count
        rejected_count += scenes.count(None)
        return [scene or Scene() for scene in scenes]

    scenes = map(
        replace_rejected, parse_with_cache(cache_directory, [image.captions for image in images])
    )
    counts = count_edges(zip(images, scenes, strict=True), min_caption_count)
    problem = (
        f"{rejected_count:,} of {caption_count:,} captions are not English, or too long to parse"
    )
    if rejected_count > caption_count / 2:
        raise UserError(f"VICTR requires English captions, but {problem}.")
    if not counts["basic"]:
        raise UserError(
            f"VICTR found no object that occurs in victr.min_caption_count={min_caption_count} or"
            f" more of the {caption_count:,} captions. Add captions that name objects, or lower it."
        )
    if rejected_count:
        log.warning("victr: %s. They have no scene graph.", problem)
    if not any(counts[name] for name in POSITIONS):
        log.warning(
            "victr: no relation has bounding boxes, so the positional graphs are empty. Set"
            " victr.annotations to COCO's annotations to add them."
        )
    node_counts = ", ".join(f"{name} {len(index_nodes(edges)):,}" for name, edges in counts.items())
    log.info("victr: %s captions; nodes: %s", f"{caption_count:,}", node_counts)
    return counts


class VictrStage(VictrDeclaration, StageSpec):
    title = "VICTR"
    usage = "victr = ufc_jax.load_victr(PATH)"

    @cached_property
    def images(self) -> list[AnnotatedImage]:
        """The captions and boxes that the graphs are counted from."""
        if self.s.pretrained:
            return []
        path, annotations_path = self.config.data.path, self.s.annotations
        is_file_source = path and not path.startswith(("builtin://", "tfds://"))
        data_images = read_annotations(path) if is_file_source else {}
        if data_images and self.config.generator in (self.name, self.alias):
            images = [*data_images.values()]
        else:  # only what the generator trains on
            boxes = {name: image.boxes for name, image in data_images.items()}
            examples = self.job.corpus.get_split("train")
            images = [
                AnnotatedImage(example.captions, boxes.get(example.name, ()))
                for example in examples
            ]
        extra_images = read_annotations(annotations_path) if annotations_path else {}
        if annotations_path and not any(image.boxes for image in extra_images.values()):
            raise UserError(
                f"victr.annotations={annotations_path} has no bounding boxes. It must contain"
                " COCO's captions_*.json and instances_*.json."
            )
        return images + [image for name, image in extra_images.items() if name not in data_images]

    @cached_property
    def counts(self) -> dict[str, EdgeCounts]:
        if not self.is_new:
            return self.load(self.job.run).counts
        if self.origin:
            counts = self.load(self.origin).counts
            min_caption_count = read_min_caption_count(
                self.origin.get_file_path(self.name, GRAPHS_FILENAME)
            )
        else:
            min_caption_count = self.s.min_caption_count
            counts = count_graphs(
                self.images, self.job.workdir / SCENE_CACHE_DIRNAME, min_caption_count
            )
        write_record(self.directory / GRAPHS_FILENAME, make_graph_record(counts, min_caption_count))
        return counts

    def get_data_fingerprint(self) -> str:
        return compute_fingerprint(self.images)

    def record(self) -> Record:
        return {"sources": {}, "graphs": compute_graphs_fingerprint(self.counts)}

    def build(self) -> Stage:
        return build_gcn_stage(self.s, self.counts)

    @classmethod
    def load(cls, run: Run) -> Victr:
        record, file = run.get_record(cls.name), run.get_file_path(cls.name, GRAPHS_FILENAME)
        if compute_graphs_fingerprint(counts := read_counts(file)) != record["graphs"]:
            raise UserError(f"{file} differs from the graphs that the GCNs were trained on.")
        return Victr(counts, run.params(cls.name))

    @classmethod
    def get_export_files(cls, run: Run) -> dict[str, bytes]:
        return {GRAPHS_FILENAME: run.get_file_path(cls.name, GRAPHS_FILENAME).read_bytes()}

    @classmethod
    def redact_export(
        cls, run: Run, records: dict[str, Record], files: dict[str, bytes]
    ) -> tuple[dict[str, Record], dict[str, bytes]]:
        if read_min_caption_count(run.get_file_path(cls.name, GRAPHS_FILENAME)) > 1:
            return records, files
        if not is_workdir(run.path):
            log.warning("%s may contain words from single captions in its VICTR graphs.", run.path)
            return records, files
        parent = run.get_record(cls.name)["settings"].get("victr.pretrained", "")
        workdirs = [run.directory, *([to_path(parent)] if parent and is_workdir(parent) else [])]
        scenes = (x for path in workdirs for x in iter_cached_scenes(path / SCENE_CACHE_DIRNAME))
        victr = Victr(redact_rare_nodes(cls.load(run).counts, scenes), run.params(cls.name))
        updated_records = {
            name: record | {"sources": record["sources"] | {"victr": victr.fingerprint}}
            for name, record in records.items()
            if "victr" in record["sources"]
        } | {cls.name: records[cls.name] | {"graphs": compute_graphs_fingerprint(victr.counts)}}
        content = serialize_record(make_graph_record(victr.counts, min_caption_count=2))
        return records | updated_records, files | {GRAPHS_FILENAME: content}


@convert_io_errors()
def load_victr(path: PathLike) -> Victr:
    """Loads the trained graphs of a VICTR run, or of a generator that uses VICTR.

    Args:
        path: A work directory, an export directory or `hf://org/name`.

    Returns:
        The graphs with their embeddings.

    Raises:
        UserError: `path` has no trained VICTR stage, or its files are damaged.
    """
    return VictrStage.load(open_run(path))
