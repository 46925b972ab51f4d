import pytest

from ufc_jax.data.token_cache import pad_sequences
from ufc_jax.errors import UserError
from ufc_jax.storage.migrations import is_legacy_text_model
from ufc_jax.text.tokenizer import Tokenizer

CAPTIONS = ["Puma Men Red T-shirt", "Nike Women Blue T-Shirt", "女士红色连衣裙"] * 5


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(CAPTIONS, 32_000)


@pytest.mark.parametrize("prompt", ["red t-shirt", "RED  T SHIRT ", "ｒｅｄ t_shirt"])
def test_case_width_and_separators_do_not_change_tokens(tokenizer, prompt):
    assert tokenizer.encode(prompt) == tokenizer.encode("Red T-shirt")


@pytest.mark.parametrize("text", ["红色连衣裙", "蓝色 zebra 🦓"])
def test_decode_inverts_encode(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_training_is_deterministic(tokenizer):
    assert Tokenizer.train(CAPTIONS, 32_000).model == tokenizer.model


def test_too_small_vocabulary_reports_the_minimum():
    with pytest.raises(UserError, match=r"text\.vocabulary above 2\d\d"):
        Tokenizer.train(CAPTIONS, 100)


def test_tokenizer_without_captions_rejects_text():
    with pytest.raises(UserError, match="without captions"):
        Tokenizer.train([], 1000).encode("a dog")


def test_sequences_are_padded_and_truncated():
    assert pad_sequences([[], [1], [1, 2, 3]], 2).tolist() == [[-1, -1], [1, -1], [1, 2]]


PRIVATE_CAPTIONS = [
    "王小明在家里",
    "李华的生日",
    "janedoe",
    "红色连衣裙",
    "红色连衣裙子",
    "红色衬衫",
]


def test_model_contains_no_entire_caption_or_unshared_substring():
    tokenizer = Tokenizer.train([*PRIVATE_CAPTIONS * 3, "watch", "black watch"], 32_000)
    for private_text in (*PRIVATE_CAPTIONS, "小明", "生日", "jane"):
        assert private_text.encode() not in tokenizer.model
        assert tokenizer.decode(tokenizer.encode(private_text)) == private_text
    assert [len(tokenizer.encode(x)) for x in ("watch", "红色")] == [1, 1]
    assert not is_legacy_text_model(tokenizer.model)


def test_word_from_a_single_caption_is_not_a_token():
    captions = [*CAPTIONS, "red shirt of Kowalczyk (Kowalczyk), phone 5550142"]
    extended = Tokenizer.train(CAPTIONS, 32_000).extend_vocabulary(captions, 100)
    for tokenizer in (Tokenizer.train(captions, 32_000), extended):
        for private_text in ("kowa", "czyk", "555", "0142"):
            assert private_text.encode() not in tokenizer.model
        assert tokenizer.decode(tokenizer.encode("kowalczyk 5550142")) == "kowalczyk 5550142"
        assert len(tokenizer.encode("red shirt")) == 2


@pytest.mark.parametrize("max_vocab_size", [290, 32_000])
def test_extended_vocabulary_adds_words_and_preserves_existing_ids(max_vocab_size):
    old_captions = ["men red shirt", "women blue shirts, size 42", "men's blue shoes"] * 2
    parent = Tokenizer.train(old_captions, max_vocab_size)
    child = parent.extend_vocabulary(
        2 * ["red jacket", "blue shir, men", "women 蓝色 shoes", *old_captions], 100
    )
    assert [*map(child.encode, old_captions)] == [*map(parent.encode, old_captions)]
    for word in ("jacket", "蓝色"):
        assert len(child.encode(word)) == 1 < len(parent.encode(word))
        assert child.decode(child.encode(f"red {word}s, {word}")) == f"red {word}s, {word}"
    grandchild = Tokenizer(child.model).extend_vocabulary(["红 jacket"], 100)
    assert grandchild.encode("red jacket") == child.encode("red jacket")
    assert parent.extend_vocabulary(old_captions, 100).model == parent.model
    assert len(parent.extend_vocabulary(2 * ["the quick jacket"], 2)) == len(parent) + 2


def test_unknown_words_are_those_in_no_caption():
    captions = ["Nike Men's Sports Shoes", "a catwalk, in Paris", "hamburger", "红色的鞋", "🐼"]
    tokenizer = Tokenizer(Tokenizer.train(captions, 400).model)
    assert not any(map(tokenizer.find_unknown_words, [*captions, "PARIS-shoes!", "鞋的红色"]))
    unknown_words = tokenizer.find_unknown_words("Sneakers or cat sneakers in 红色的手提包 🎈")
    assert unknown_words == ["sneakers", "or", "cat", "手提包", "🎈"]
    assert b"hamburger" not in tokenizer.model
    extended = tokenizer.extend_vocabulary(["white sneakers"], 10)
    assert extended.find_unknown_words("white sneakers or shoes") == ["or"]
