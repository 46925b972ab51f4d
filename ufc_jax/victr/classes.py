"""COCO's 80 classes and 12 super-categories, and the words that captions use for them."""

import re
from functools import lru_cache

_CLASSES = {
    "person": "person",
    "vehicle": "bicycle, car, motorcycle, airplane, bus, train, truck, boat",
    "outdoor": "traffic light, fire hydrant, stop sign, parking meter, bench",
    "animal": "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe",
    "accessory": "backpack, umbrella, handbag, tie, suitcase",
    "sports": """frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove,
        skateboard, surfboard, tennis racket""",
    "kitchen": "bottle, wine glass, cup, fork, knife, spoon, bowl",
    "food": "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake",
    "furniture": "chair, couch, potted plant, bed, dining table, toilet",
    "electronic": "tv, laptop, mouse, remote, keyboard, cell phone",
    "appliance": "microwave, oven, toaster, sink, refrigerator",
    "indoor": "book, clock, vase, scissors, teddy bear, hair drier, toothbrush",
}

_SYNONYMS = {
    "person": """people, man, woman, boy, girl, child, kid, baby, toddler, infant, teenager, teen,
        adult, guy, lady, gentleman, male, female, human, someone, somebody, mother, father, mom,
        dad, parent, son, daughter, friend, bride, groom, player, athlete, batter, catcher, umpire,
        referee, goalie, skier, surfer, skater, skateboarder, snowboarder, swimmer, runner, climber,
        hiker, rider, biker, cyclist, bicyclist, motorcyclist, jockey, cowboy, driver, pilot,
        passenger, pedestrian, tourist, spectator, customer, student, worker, vendor, farmer, chef,
        cook, doctor, soldier, officer, policeman, fireman, firefighter, businessman, fisherman""",
    "bicycle": "bike",
    "car": "automobile, taxi, cab, sedan, suv, jeep, van, minivan",
    "motorcycle": "motorbike, motor bike, motor cycle, dirt bike, moped, scooter",
    "airplane": "plane, aeroplane, aircraft, airliner, jet, jetliner, biplane",
    "train": "locomotive, tram, trolley, train car, train engine",
    "truck": "pickup, lorry, firetruck, fire engine",
    "boat": "ship, sailboat, yacht, canoe, kayak, ferry, motorboat, speedboat",
    "traffic light": "stoplight, stop light, traffic signal",
    "fire hydrant": "hydrant",
    "parking meter": "meter",
    "bird": "duck, goose, swan, gull, seagull, pigeon, parrot, owl, eagle, hawk, pelican, ostrich",
    "cat": "kitten, kitty",
    "dog": "puppy, pup, terrier, retriever, poodle, bulldog, beagle, collie, pug, greyhound",
    "horse": "pony, foal, stallion",
    "sheep": "lamb, ram",
    "cow": "cattle, bull, calf, ox",
    "backpack": "back pack, rucksack",
    "umbrella": "parasol",
    "handbag": "purse, bag",
    "tie": "necktie, bowtie",
    "suitcase": "luggage, suit case, briefcase",
    "skis": "ski",
    "snowboard": "snow board",
    "sports ball": "ball, baseball, football, basketball, volleyball",
    "baseball bat": "bat",
    "baseball glove": "glove, mitt",
    "skateboard": "skate board",
    "surfboard": "surf board",
    "tennis racket": "racket, racquet",
    "wine glass": "wineglass, goblet",
    "cup": "mug, teacup",
    "sandwich": "burger, hamburger, cheeseburger",
    "hot dog": "hotdog, chili dog, corn dog",
    "donut": "doughnut",
    "cake": "cupcake, cheesecake",
    "chair": "armchair, stool, recliner",
    "couch": "sofa, loveseat",
    "potted plant": "plant, houseplant",
    "dining table": "table",
    "tv": "television, television set, tv screen, monitor",
    "remote": "remote control, controller",
    "cell phone": "phone, cellphone, smartphone, iphone",
    "microwave": "microwave oven",
    "oven": "stove",
    "refrigerator": "fridge",
    "scissors": "scissor",
    "teddy bear": "teddy, teddybear, stuffed animal",
    "hair drier": "hair dryer, hairdryer, blow dryer",
    "toothbrush": "tooth brush",
}

SUPER_CLASSES = tuple(_CLASSES)
# Each class's super-category, in COCO's order.
COCO_CLASSES = {
    name: category for category, names in _CLASSES.items() for name in re.split(r",\s+", names)
}
_CLASS_BY_NAME = {name: name for name in COCO_CLASSES} | {
    synonym: name for name, synonyms in _SYNONYMS.items() for synonym in re.split(r",\s+", synonyms)
}
_PLURAL_RULES = (
    ("s$", ""),
    ("es$", ""),
    ("ies$", "y"),
    ("ives$", "ife"),
    ("men$", "man"),
    ("ren$", ""),
)


@lru_cache(maxsize=1 << 16)
def get_coco_class(name: str) -> str | None:
    """Returns the COCO class of the longest suffix of `name` that is a class or a synonym.

    "man" and "tennis player" are "person", "pickup truck" is "truck", "hot dog" is "hot dog".
    """
    words = name.lower().replace("-", " ").split()
    for start in range(len(words)):
        suffix = " ".join(words[start:])
        for form in (suffix, *(re.sub(*rule, suffix) for rule in _PLURAL_RULES)):
            if form in _CLASS_BY_NAME:
                return _CLASS_BY_NAME[form]
    return None


def get_super_class(name: str) -> str | None:
    """Returns the super-category of the COCO class of `name`, or None if it has no class."""
    return COCO_CLASSES.get(get_coco_class(name) or "")
