import json
import subprocess
import sys
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
from PIL import ImageColor
from scipy import ndimage

from ufc_jax import UserError, parse_scene
from ufc_jax.main import main
from ufc_jax.victr import drawing
from ufc_jax.victr.parser import lexicon
from ufc_jax.victr.parser.parsing import MAX_CHARACTERS, parse_scenes
from ufc_jax.victr.scene import Scene


def get_facts(caption):
    scene = parse_scene(caption)
    names = scene.objects
    return {f"{names[i]}: {word}" for i, word in scene.attributes} | {
        f"{names[i]} > {word} > {names[j]}" for i, word, j in scene.relations
    }


def test_plural_subjects_and_objects_are_paired():
    assert parse_scene("two men are riding brown horses") == Scene(
        ("man", "man", "horse", "horse"),
        ((2, "brown"), (3, "brown")),
        ((0, "ride", 2), (1, "ride", 3)),
    )


def test_plural_subjects_relate_to_one_singular_object():
    assert parse_scene("two men are riding a brown horse") == Scene(
        ("man", "man", "horse"), ((2, "brown"),), ((0, "ride", 2), (1, "ride", 2))
    )


@pytest.mark.parametrize(
    ("caption", "counts"),
    [
        ("a flock of sheep", {"sheep": 5}),
        ("the sheep is grazing", {"sheep": 1}),
        ("a kite above the sheep", {"kite": 1, "sheep": 1}),
        ("the sheep are grazing", {"sheep": 2}),
        ("a single orange placed on a plate", {"orange": 1, "plate": 1}),
        ("boys jacket", {"boys jacket": 1}),
        ("a layer of snow", {"snow": 1}),
        ("dogs on a beach", {"dog": 2, "beach": 1}),
        ("both of the cats", {"cat": 2}),
        ("a dozen eggs and 3 knives", {"egg": 12, "knife": 3}),
        ("three children holding kites", {"child": 3, "kite": 3}),
        ("a group of four people", {"person": 4}),
        ("a close up of a cat", {"cat": 1}),
        ("500 birds", {"bird": 5}),
        ("a pair of scissors", {"scissors": 1}),
        ("a street with no cars", {"street": 1}),
        ("a man is not wearing a hat", {"man": 1}),
        ("A dog runs. The dog is brown.", {"dog": 1}),
    ],
)
def test_objects_are_copied_by_their_count(caption, counts):
    assert Counter(parse_scene(caption).objects) == counts


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("dog chases cat", "dog > chase > cat"),
        ("some small finches perch on a feeder", "finch > perch on > feeder, finch: small"),
        ("towel on ground", "towel > on > ground"),
        ("a cat and a dog sit on a bed", "cat > sit on > bed, dog > sit on > bed"),
        ("a girl holding a cup and a fork", "girl > hold > cup, girl > hold > fork"),
        ("a black and white cow", "cow: black, cow: white"),
        ("the car is red and the bus is light blue", "car: red, bus: light blue"),
        ("the ball is kicked by a boy", "boy > kick > ball"),
        ("a car parked by a tree", "car > park by > tree"),
        ("a man feeds a cat that sleeps on a sofa", "man > feed > cat, cat > sleep on > sofa"),
        ("the shirt that the man is wearing", "man > wear > shirt"),
        ("the woman's dog chases a cat", "woman > have > dog, dog > chase > cat"),
        ("the tail of a horse", "horse > have > tail"),
        ("a boy and his dog", "boy > have > dog"),
        ("a metal fire hydrant", "fire hydrant: metal"),
        ("a hot dog on a cutting board", "hot dog > on > cutting board"),
        ("a bench in front of a wall", "bench > in front of > wall"),
        ("a zebra standing next to a tree", "zebra > stand next to > tree"),
        ("a man in a hat riding a horse", "man > wear > hat, man > ride > horse"),
        ("a man riding a bike down a hill", "man > ride > bike, man > ride down > hill"),
        ("a plate with a slice of cake on it", "cake > on > plate, cake: slice"),
        ("in the kitchen there is a cat", "cat > in > kitchen"),
        ("a picture on a wall", "picture > on > wall"),
        ("a ring on her left hand", "ring > on > left hand"),
        ("above a dog and a cat is a bird", "bird > above > dog, bird > above > cat"),
        ("a snow-covered hill", "snow > cover > hill"),
        ("two women facing each other", "woman > face > woman"),
    ],
)
def test_grammatical_constructions(caption, expected):
    assert get_facts(caption) == set(expected.split(", "))


@pytest.mark.parametrize(
    ("caption", "relation"),
    [
        ("two cats left of a duck", "left of"),
        ("Two cats are right of a single duck.", "right of"),
        ("left of one duck are two cats", "left of"),
        ("two cats on the left-hand side of a duck", "on left side of"),
        ("two cats directly above a duck", "above"),
        ("two cats lower down than a duck", "lower than"),
        ("a duck with two cats to its left", "to left of"),
        ("a duck with two cats underneath", "under"),
        ("a duck and two cats above it", "above"),
        ("a duck, and to its right are two cats", "to right of"),
        ("A duck. Below it, there are two cats.", "under"),
        ("two cats above and a duck below", "above"),
        ("a picture showing two cats above a duck", "above"),
        ("this image shows two cats above a duck", "above"),
        ("a scene containing exactly two cats above a duck", "above"),
        ("two cats above a duck in the picture", "above"),
        ("In this photo, two cats are above a duck.", "above"),
    ],
)
def test_spatial_paraphrases_give_one_triple(caption, relation):
    assert Counter(parse_scene(caption).objects) == {"cat": 2, "duck": 1}
    assert get_facts(caption) == {f"cat > {relation} > duck"}


@pytest.mark.parametrize(
    "caption",
    [
        "a cat on the left and a duck on the right",
        "On the right is a duck, on the left is a cat.",
        "a cat on the left of the picture, a duck on the right",
    ],
)
def test_opposite_regions_imply_a_relation(caption):
    assert get_facts(caption) == {"cat: on the left", "duck: on the right", "cat > left of > duck"}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        # Compounds that denote two objects
        ("a bird on a tree branch", "bird > on > branch, tree > have > branch"),
        ("a white bathroom sink", "sink > in > bathroom, sink: white"),
        ("a dark haired woman", "woman > have > hair, hair: dark"),
        ("a tree lined street", "tree > line > street"),
        ("the word stop on a sign", "word > on > sign, word: stop"),
        ("a wii controller", "controller: wii"),
        # Variant spellings and typos
        ("a cell phone on the side walk", "cellphone > on > sidewalk"),
        ("a multicolored tee shirt", "t-shirt: multi-colored"),
        ("a girafe weaing a hat", "giraffe > wear > hat"),
        ("a watch on the mans wrist", "watch > on > wrist, man > have > wrist"),
        (
            "a cat with a collar around it's neck",
            "cat > with > collar, collar > around > neck, cat > have > neck",
        ),
        ("bench people are sitting on", "person > sit on > bench"),
        # Nouns that look like verbs, and verbs that look like nouns
        ("the tennis court the man is on", "man > on > tennis court"),
        ("the railing the man is leaning against", "man > lean against > railing"),
        ("a sandwich and sauce on a plate", "sandwich > on > plate, sauce > on > plate"),
        ("a man driving a moped", "man > drive > moped"),
        ("a man preparing to hit tennis ball", "man > hit > tennis ball"),
        ("a woman texting on a bench", "woman > texting on > bench"),
        ("there are chopped onions in a pot", "onion > in > pot, onion: chopped"),
        ("the men are all wearing hats", "man > wear > hat"),
        # Attachment
        ("a cup of tea and a fork on a tray", "tea > in > cup, cup > on > tray, fork > on > tray"),
        ("the basket of a bicycle", "bicycle > have > basket"),
        ("a man putting luggage in a van", "man > put > luggage, luggage > in > van"),
        ("a man watching a kite fly over a lake", "man > watch > kite, kite > fly over > lake"),
        ("a boy swinging a bat to hit a ball", "boy > swing > bat, boy > hit > ball"),
        # Multiword verbs and prepositions
        ("she is holding up a phone", "woman > hold > phone"),
        ("a man taking a picture of a sign", "man > take photo of > sign"),
        ("a giraffe lying down", "giraffe: lying down"),
        ("two zebras side by side", "zebra > side by side with > zebra"),
        ("a logo in the top left corner of a sign", "logo > in top left corner of > sign"),
    ],
)
def test_caption_specific_constructions(caption, expected):
    assert get_facts(caption) == set(expected.split(", "))


def test_case_and_whitespace_are_normalized():
    assert parse_scene("A RED Bus\n on a  Street.\n") == Scene(
        ("bus", "street"), ((0, "red"),), ((0, "on", 1),)
    )


@pytest.mark.parametrize("caption", ["", " \n", "...", "🐶", "-"])
def test_a_caption_without_words_has_an_empty_scene(caption):
    assert parse_scene(caption) == Scene()


@pytest.mark.parametrize(
    "caption",
    [
        "一只狗在草地上",
        "Собака бежит по траве",
        "Un chat noir sur la table",
        "Ein Mann reitet ein Pferd",
        "Un perro en la playa",
    ],
)
def test_other_languages_are_rejected(caption):
    with pytest.raises(UserError, match="not English"):
        parse_scene(caption)


@pytest.mark.parametrize(
    ("caption", "name"),
    [
        ("Puma Men Red T-shirt", "t-shirt"),
        ("a dgo on the grass", "grass"),
        ("zebra", "zebra"),
        ("crème brûlée on a plate", "plate"),
    ],
)
def test_brands_typos_and_loan_words_are_english(caption, name):
    assert name in parse_scene(caption).objects


def test_parse_scenes_matches_parse_scene_and_yields_none_for_rejected_captions():
    captions = ["two dogs on a sofa", "", "A man who is tall holds an umbrella over a small child."]
    scenes = parse_scenes(iter(["一只狗", *captions, "dog " * MAX_CHARACTERS]))
    assert list(scenes) == [None, *map(parse_scene, captions), None]


def test_caption_over_max_characters_is_rejected():
    with pytest.raises(UserError, match="2,001 characters; the maximum is 2,000"):
        parse_scene("a" * (MAX_CHARACTERS + 1))


@pytest.mark.parametrize(
    "caption", ["19 men near 19 dogs near " * 70, "19 men and " * 80 + "near " + "19 dogs, " * 80]
)
def test_scene_size_is_bounded(caption):
    scene = parse_scene(caption)
    assert 100 <= len(scene.objects) < 300
    assert 100 <= len(scene.relations) < 1000


def test_scene_round_trips_through_json():
    scene = parse_scene("a tall man on a bench")
    assert Scene(**json.loads(json.dumps(asdict(scene)))) == scene
    assert scene.super_classes == ("person", "outdoor")


def test_the_parser_imports_without_spacy_or_jax():
    code = "import sys, ufc_jax.victr.parser.parsing; print({'spacy', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_missing_dependency_error_gives_the_install_command(monkeypatch):
    load_pipeline = lexicon.load_pipeline.__wrapped__
    monkeypatch.setattr(lexicon, "SPACY_MODEL", "en_absent")
    with pytest.raises(UserError, match="Run: python -m spacy download en_absent"):
        load_pipeline()
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(UserError, match="Run: pip install 'spacy"):
        load_pipeline()


def test_parse_command_prints_json_and_never_overwrites_a_drawing(tmp_path, capsys):
    output_path = tmp_path / "new/graph.png"
    assert main(["parse", "a red bus on a street", f"--out={output_path}"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "objects": ["bus", "street"],
        "attributes": [[0, "red"]],
        "relations": [[0, "on", 1]],
        "super_classes": ["vehicle", None],
    }
    first_drawing = output_path.read_bytes()
    assert main(["parse", "a cat", f"--out={output_path}"]) == 1
    assert "exists" in capsys.readouterr().err
    assert output_path.read_bytes() == first_drawing


def test_a_drawing_has_a_box_for_each_node_even_in_a_cycle():
    scene = Scene(("cat", "dog"), ((0, "red"),), ((0, "chase", 1), (1, "chase", 0)))
    pixels = np.array(drawing.draw_scene(scene))
    for color, box_count in [
        (drawing.OBJECT_COLOR, 2),
        (drawing.RELATION_COLOR, 2),
        (drawing.ATTRIBUTE_COLOR, 1),
    ]:
        filled = (pixels == ImageColor.getrgb(color)).all(-1)
        assert ndimage.label(ndimage.binary_fill_holes(filled))[1] == box_count
