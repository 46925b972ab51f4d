"""A caption reader that also encodes each caption's scene graph."""

import contextlib
import dataclasses
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from PIL import Image

from ufc_jax.data.token_cache import EncodedExamples, TokenBatch
from ufc_jax.errors import UserError
from ufc_jax.text.reader import CaptionReader, format_word_list
from ufc_jax.victr.drawing import draw_scene
from ufc_jax.victr.embedding import SCENE_LENGTH, Victr
from ufc_jax.victr.parser import parsing
from ufc_jax.victr.scene import Scene
from ufc_jax.victr.scene_cache import parse_with_cache
from ufc_jax.victr.stage import SCENE_CACHE_DIRNAME

# A prompt is parsed for both its warnings and its drawing.
_parse_scene_memoized = lru_cache(maxsize=1 << 16)(parsing.parse_scene)


def _count_distinct_nodes(scene: Scene) -> int:
    """Ignores copies of an object, so that a large count does not outweigh a detailed caption."""
    names = scene.objects
    attributes = {(names[i], word) for i, word in scene.attributes}
    relations = {(names[i], word, names[j]) for i, word, j in scene.relations}
    return len({*names}) + len(attributes) + len(relations)


@dataclasses.dataclass(frozen=True)
class SceneReader(CaptionReader):
    victr: Victr | None
    richest_caption_only: bool = False  # retains only each image's largest scene
    cache_directory: Path = Path(SCENE_CACHE_DIRNAME)

    @property
    def scene_length(self) -> int:
        return SCENE_LENGTH if self.victr else 0

    @property
    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints | ({"victr": self.victr.fingerprint} if self.victr else {})

    @property
    def cache_key(self) -> object:
        if self.victr or self.richest_caption_only:
            return self.fingerprints, self.richest_caption_only, parsing.PARSER_VERSION
        return self.fingerprints

    def encode_prompts(self, texts: Sequence[str]) -> TokenBatch:
        scenes = self.victr and self.victr.encode(
            scene or Scene() for scene in parsing.parse_scenes(texts)
        )
        return super().encode_prompts(texts)._replace(scene=scenes)

    def encode_captions(self, captions_by_image: Sequence[Sequence[str]]) -> EncodedExamples:
        if not (self.victr or self.richest_caption_only):
            return super().encode_captions(captions_by_image)
        scenes_by_image = parse_with_cache(self.cache_directory, captions_by_image)
        selected = [*map(self._select_captions, captions_by_image, scenes_by_image, strict=True)]
        encoded = super().encode_captions([[text for text, _ in pairs] for pairs in selected])
        if not self.victr:
            return encoded
        ids = [[self.victr.encode_scene(scene) for _, scene in pairs] for pairs in selected]
        return encoded._replace(scenes=ids)

    def _select_captions(
        self, texts: Sequence[str], scenes: Sequence[Scene | None]
    ) -> list[tuple[str, Scene]]:
        """Returns the (caption, scene) pairs of one image to train on."""
        pairs = [(text, scene or Scene()) for text, scene in zip(texts, scenes, strict=True)]
        if self.richest_caption_only and pairs:
            return [max(pairs, key=lambda pair: _count_distinct_nodes(pair[1]))]
        return pairs

    def get_warnings(self, text: str) -> list[str]:
        messages = super().get_warnings(text)
        if self.victr and (reason := parsing.get_rejection_reason(text)):
            messages.append(f"{reason} The prompt is encoded without a scene graph.")
        elif self.victr and (words := self.victr.find_unknown_words(_parse_scene_memoized(text))):
            messages.append(
                f"VICTR has no embedding for these words of a prompt: '{format_word_list(words)}'"
            )
        return messages

    def make_illustration(self, text: str) -> Image.Image | None:
        if self.victr and text.strip():
            with contextlib.suppress(UserError):  # not English, or too large to draw
                scene = _parse_scene_memoized(text)
                return draw_scene(scene, self.victr.find_unknown_words(scene))
        return None
