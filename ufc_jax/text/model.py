"""The base class of the models that a `TextStage` trains."""

from collections.abc import Sequence

import jax
from PIL import Image

from ufc_jax.contracts.model import Model
from ufc_jax.data.corpus import SUGGESTED_PROMPT_COUNT
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.storage.runs import Run
from ufc_jax.text.stage import TextStage


class TextModel(Model):
    """A `Model` that tokenizes prompts as its stage tokenized the training captions.

    Args:
        run: The run or export that has the weights.
        spec: The stage class that trained the model.

    Attributes:
        tokenizer: The stage's tokenizer. Its `len` is the vocabulary size.
        reader: The `CaptionReader` that encodes prompts.

    Raises:
        UserError: If the run's text model is missing, or differs from the one used in training.
    """

    def __init__(self, run: Run, spec: type[TextStage]) -> None:
        super().__init__(run, spec)
        self.reader = spec.load_reader(run)
        run.check_sources(self.stage, self.reader.fingerprints)
        self.tokenizer, self.reads_text = self.reader.tokenizer, bool(len(self.reader.tokenizer))
        if not (self.examples or run.get_record(self.stage).get("fine_tuned")):
            self.examples = self.tokenizer.list_common_words()[:SUGGESTED_PROMPT_COUNT]

    def tokens(self, texts: Sequence[str], num: int = 1) -> TokenBatch:
        """Tokenizes a batch of prompts.

        Args:
            texts: The prompts.
            num: How many consecutive times to repeat each prompt.

        Returns:
            A batch whose `text` holds token ids [len(texts) * num, text.length], padded with -1.
        """
        return jax.tree.map(lambda x: x.repeat(num, 0), self.reader.encode_prompts(texts))

    def get_prompt_warnings(self, text: str) -> list[str]:
        return self.reader.get_warnings(text)

    def illustrate_prompt(self, text: str) -> Image.Image | None:
        return self.reader.make_illustration(text)

    def get_caveats(self, captions: Sequence[str]) -> dict[str, object]:
        reader, encoder = self.reader, self.reader.encoder
        truncated_count = sum(
            len(reader.tokenize_text(caption)) > reader.max_length for caption in captions
        )
        encoder_entry = {"text_encoder": encoder.name or encoder.fingerprint} if encoder else {}
        return {"cut_captions": truncated_count, **encoder_entry}
