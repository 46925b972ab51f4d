import pytest

from tests.helpers import write_files
from tests.text.fake_bert import write_bert
from ufc_jax.text.encoder import PretrainedTextEncoder
from ufc_jax.text.reader import CaptionReader

WORDS = ["İstanbul", "istanbul", "mug", "##s"]  # their ids start at 4


@pytest.mark.parametrize(("do_lower_case", "expected_id"), [(False, 4), (True, 5)])
def test_encoder_follows_do_lower_case(tmp_path, do_lower_case, expected_id):
    encoder = PretrainedTextEncoder.from_source(write_bert(tmp_path, WORDS, do_lower_case))
    write_files(tmp_path, encoder.read_local_files())
    stored = PretrainedTextEncoder.from_stored(encoder.model, tmp_path.joinpath)
    assert stored.fingerprint == encoder.fingerprint
    assert CaptionReader(stored, 8).tokenize_text("İstanbul mugs") == [2, expected_id, 6, 7, 3]


def test_encoder_stored_without_a_casing_rule_lowercases(tmp_path):
    write_files(
        tmp_path,
        PretrainedTextEncoder.from_source(write_bert(tmp_path, WORDS, False)).read_local_files(),
    )
    stored = PretrainedTextEncoder.from_stored(b'{"encoder": ""}', tmp_path.joinpath)
    assert CaptionReader(stored, 8).tokenize_text("MUG") == [2, 6, 3]
