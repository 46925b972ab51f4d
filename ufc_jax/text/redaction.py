"""Keeps words from a single caption, such as names, out of the exports of older runs.

Earlier releases made a token of any word. The embeddings are indexed by token id, so those tokens
cannot be removed. Their text is replaced instead, and all other tokens keep their ids.
"""

from collections import Counter

from ufc_jax.data.token_cache import TokenCache, is_cache_complete
from ufc_jax.errors import UserError
from ufc_jax.filesystem import list_directory, path_exists
from ufc_jax.storage.files import Record
from ufc_jax.storage.migrations import TEXT_MODEL_MARKER, is_legacy_text_model
from ufc_jax.storage.opening import is_workdir, open_run
from ufc_jax.storage.runs import Run
from ufc_jax.text.reader import TEXT_MODEL_FILE
from ufc_jax.text.stage import TOKEN_CACHE_DIRECTORY
from ufc_jax.text.tokenizer import Tokenizer
from ufc_jax.text.vocabulary import ModelProto, TokenType, find_shared_substrings

CaptionCounts = Counter[tuple[int, ...]]  # by token ids


def _count_captions(run: Run, stage_name: str, tokenizer: Tokenizer) -> tuple[CaptionCounts, bool]:
    """Counts the training captions in the token caches of `run` and of its ancestors.

    Also returns whether the counts are complete. They are not if an ancestor is an export.
    """
    counts, root = CaptionCounts(), run.directory / TOKEN_CACHE_DIRECTORY
    for directory in filter(is_cache_complete, (root / x / "train" for x in list_directory(root))):
        columns = (shard["captions"].values for shard in TokenCache(directory, 0).shards)
        counts |= Counter(tuple(ids) for column in columns for ids in column.to_pylist())
    # A stale cache has another tokenizer's ids, which fail the round trip. `mirror` repeats rows.
    counts = Counter(
        {
            ids: (count + 1) // 2 if run.config.data.get("mirror") else count
            for ids, count in counts.items()
            if 0 <= max(ids, default=-1) < len(tokenizer)
            and tokenizer.encode(tokenizer.decode([*ids])) == [*ids]
        }
    )
    if not counts:
        raise UserError(
            f"The text model may contain words from single captions, and {root} has no token cache"
            " to find them with. Restore it, or export with include_rare_words=True."
        )
    settings = run.get_record(stage_name)["settings"]
    parent = settings.get(f"{stage_name}.pretrained") or settings.get(f"{stage_name}.init_from")
    if not (parent and is_workdir(parent)):
        return counts, not parent
    parent_counts, is_complete = _count_captions(open_run(parent), stage_name, tokenizer)
    return counts | parent_counts, is_complete


def _redact_tokens(model: bytes, counts: CaptionCounts, is_complete: bool) -> bytes:
    """Retains the substrings of shared tokens too, because BPE builds those tokens from them."""
    proto = ModelProto.FromString(model)
    captions = (ids for ids, count in counts.items() for _ in range(min(count, 2)))
    tokens, used_ids = [entry.piece for entry in proto.pieces], set().union(*counts)
    shared = find_shared_substrings(enumerate([tokens[i] for i in ids] for ids in captions))
    for token_id, entry in enumerate(proto.pieces):
        # Incomplete counts apply only to the UNUSED tokens, which fine-tuning added.
        is_added = entry.type == TokenType.UNUSED and token_id in used_ids
        is_counted = is_complete and entry.type in (TokenType.NORMAL, TokenType.UNUSED)
        if (is_added or is_counted) and len(entry.piece) > 1 and entry.piece not in shared:
            entry.piece, entry.type = f"<redacted {token_id}>", TokenType.CONTROL
    if is_complete:
        proto.trainer_spec.model_prefix = TEXT_MODEL_MARKER
    return proto.SerializeToString()


def redact_rare_words(
    run: Run, records: dict[str, Record], files: dict[str, bytes]
) -> tuple[dict[str, Record], dict[str, bytes]]:
    """Returns an export's stage `records` and `files`, with any legacy text model redacted."""
    model = files.get(TEXT_MODEL_FILE, b"")
    if not (is_legacy_text_model(model) and is_workdir(run.path)):
        return records, files
    stage_name = next(x for x in records if path_exists(run.get_file_path(x, TEXT_MODEL_FILE)))
    counts, is_complete = _count_captions(run, stage_name, Tokenizer(model))
    tokenizer = Tokenizer(_redact_tokens(model, counts, is_complete))
    new_records = {
        name: record | {"sources": record["sources"] | {"text": tokenizer.fingerprint}}
        for name, record in records.items()
        if "text" in record["sources"]
    }
    return records | new_records, files | {TEXT_MODEL_FILE: tokenizer.model}
