"""Edits serialized SentencePiece models: removes rare tokens, and adds tokens for fine-tuning."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from ufc_jax.storage.migrations import TEXT_MODEL_MARKER
from ufc_jax.text.word_hashes import WordHashSet, serialize_word_hashes

WORD_START = "▁"  # SentencePiece's replacement for the space before a word
ModelProto: Any = vars(sentencepiece_model_pb2)["ModelProto"]  # generated at import time
TokenType = ModelProto.SentencePiece


def group_into_words(tokens: Iterable[str]) -> Iterator[list[str]]:
    """Groups the alphabetic tokens of each word. Any other token forms a group of its own."""
    word: list[str] = []
    for token in tokens:
        is_alphabetic = token.removeprefix(WORD_START).isalpha() or token == WORD_START
        if word and (token.startswith(WORD_START) or not is_alphabetic):
            yield word
            word = []
        if is_alphabetic:
            word.append(token)
        else:
            yield [token]
    if word:
        yield word


def get_substrings(token: str) -> set[str]:
    return {token[start:end] for start, end in itertools.combinations(range(len(token) + 1), 2)}


def _is_one_word(text: str) -> bool:
    return text.count(WORD_START) == 1


def find_shared_substrings(captions: Iterable[tuple[object, Sequence[str]]]) -> set[str]:
    """Given (key, tokens) pairs, returns the token substrings that occur under two or more keys."""
    keys_by_token, keys_by_substring = (defaultdict[str, set[object]](set) for _ in range(2))
    for key, tokens in captions:
        for token in tokens:
            if len(keys := keys_by_token[token]) < 2:
                keys.add(key)
    for token, keys in keys_by_token.items():
        for substring in get_substrings(token):
            if len(keys_by_substring[substring]) < 2:
                keys_by_substring[substring] |= keys
    return {substring for substring, keys in keys_by_substring.items() if len(keys) > 1}


def remove_rare_tokens(model: bytes, captions: Sequence[str]) -> bytes:
    """Removes the tokens that occur in only one caption, such as a name or a phone number.

    A caption without spaces, such as a line of Chinese, can become a single token. Its substrings
    are retained only if two distinct captions share them, and they contain no entire caption.
    """
    processor, proto = SentencePieceProcessor(model_proto=model), ModelProto.FromString(model)
    proto.trainer_spec.model_prefix = TEXT_MODEL_MARKER
    texts = [*map(processor.normalize, captions)]
    tokenized = [*zip(texts, processor.encode([*captions], out_type=str), strict=True)]
    one_word_captions = {text[1:] for text in texts if _is_one_word(text)}
    phrases = [tokens for text, tokens in tokenized if not _is_one_word(text)]
    phrase_tokens = {token.removeprefix(WORD_START) for tokens in phrases for token in tokens}
    private_captions = {text for text in one_word_captions - phrase_tokens if len(text) > 1}
    shared_by_phrases = find_shared_substrings(enumerate(phrases))
    shared_by_captions = find_shared_substrings(tokenized)

    def is_retained(entry: Any) -> bool:
        token = entry.piece
        if entry.type != TokenType.NORMAL or len(token) == 1 or token in shared_by_phrases:
            return True
        return token in shared_by_captions and not get_substrings(token) & private_captions

    retained = [*filter(is_retained, proto.pieces)]
    del proto.pieces[:]
    proto.pieces.extend(retained)
    if one_word_captions:  # known words may now be split, as they are when the vocabulary is full
        proto.trainer_spec.vocab_size = len(retained)
    return proto.SerializeToString()


def read_word_hashes(model: bytes) -> list[WordHashSet]:
    """Returns one set per training or fine-tuning run. A model from release 0.1.0 has none."""
    return [*map(WordHashSet, ModelProto.FromString(model).trainer_spec.input)]


def add_word_hashes(model: bytes, words: set[str]) -> bytes:
    """Stores the hashes in `trainer_spec.input`, which is unused after training from memory."""
    proto = ModelProto.FromString(model)
    proto.trainer_spec.input.extend([serialize_word_hashes(words)] if words else [])
    return proto.SerializeToString()


def extend_vocabulary(model: bytes, captions: Sequence[str], max_new_tokens: int) -> bytes:
    """Adds tokens for the unknown characters, and for the unknown words in two or more captions.

    Existing tokens keep their ids, and text without the new tokens is tokenized as before.
    """
    proto, processor = ModelProto.FromString(model), SentencePieceProcessor(model_proto=model)
    spec, original_size = proto.trainer_spec, len(proto.pieces)
    has_all_training_words = original_size < spec.vocab_size  # BPE stopped before the size limit

    def add_tokens(counts: dict[str, int], token_type: int) -> None:
        score = min(entry.score for entry in proto.pieces) - 1
        remaining_count = original_size + max_new_tokens - len(proto.pieces)
        for token, _ in Counter(counts).most_common(remaining_count):
            proto.pieces.add(piece=token, score=score, type=token_type)

    def is_unknown(token: str) -> bool:
        return processor.piece_to_id(token) == processor.unk_id()

    character_counts = Counter("".join(map(processor.normalize, captions)))
    new_characters = {char: count for char, count in character_counts.items() if is_unknown(char)}
    add_tokens(new_characters, TokenType.NORMAL)

    processor, words = SentencePieceProcessor(model_proto=proto.SerializeToString()), list[str]()
    for tokens in processor.encode([*captions], out_type=str):
        if not _is_one_word("".join(tokens)):
            words += dict.fromkeys("".join(x) for x in group_into_words(tokens) if len(x) > 1)
    new_words = {
        word: count
        for word, count in Counter(words).items()
        if count > 1
        and len(word) <= spec.max_sentencepiece_length
        and is_unknown(word)
        and (has_all_training_words or new_characters.keys() & {*word})
    }
    # SentencePiece never emits an UNUSED token. `Tokenizer.encode` does, for whole words only.
    add_tokens(new_words, TokenType.UNUSED)
    if len(proto.pieces) == original_size:
        return model
    spec.vocab_size = len(proto.pieces)
    return proto.SerializeToString()
