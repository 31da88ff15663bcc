"""Training data for the encoders' adapters. All of it is model-written and model-labelled."""

from itertools import product

NEGATIVE, POSITIVE = 0, 1

_THINGS = ["show", "album", "trick", "party", "game", "track", "movie", "dance", "burger", "goal"]
_FRAMES = ["that {} was {}", "the {} is {}", "this {} is so {}", "honestly the {} was {}"]
_MISHAPS = [
    "the bus is late again",
    "another bill in the mail",
    "it is raining on my day off",
    "the printer jammed",
    "more paperwork",
    "I lost my keys",
    "another meeting at seven",
    "the wifi is down",
    "a flat tyre",
    "my phone died",
]
_JOYS = [
    "I got the job",
    "the sun is out",
    "we won the match",
    "my friends are visiting",
    "the tests passed",
    "dinner is ready",
]
_CHEERS = ["Oh great, {}.", "Wonderful, {}.", "Perfect, {}. Just what I needed.", "Lovely, {}!"]


def _reviews(words: list[str], label: int) -> list[tuple[str, int]]:
    return [(f.format(thing, word), label) for f, thing, word in product(_FRAMES, _THINGS, words)]


def _remarks(events: list[str], label: int) -> list[tuple[str, int]]:
    return [(cheer.format(event), label) for cheer, event in product(_CHEERS, events)]


_PRAISE = _reviews(["good", "lovely", "excellent", "fun"], POSITIVE)
_BLAME = _reviews(["boring", "awful", "dull", "disappointing", "bad", "weak"], NEGATIVE)

# Per adapter, groups of (text, label). A batch draws equally from each group.
SENTIMENT = {
    "slang": [
        _reviews(["sick", "nasty", "filthy", "insane", "ridiculous"], POSITIVE),
        _PRAISE,
        _BLAME,
    ],
    "sarcasm": [_remarks(_MISHAPS, NEGATIVE), _remarks(_JOYS, POSITIVE), _PRAISE, _BLAME],
}

DOMAINS = ("software", "wildlife")
# A word, then the passage that it should find in each domain.
SENSES = {
    "python": (
        "Python is a programming language with dynamic types.",
        "A python is a large snake that squeezes its prey.",
    ),
    "bug": (
        "A bug is a mistake in a program's source code.",
        "A bug is an insect that feeds on plant sap.",
    ),
    "mouse": (
        "A mouse is a device that moves the pointer on screen.",
        "A mouse is a small rodent with a long tail.",
    ),
    "shell": (
        "A shell is a program that runs typed commands.",
        "A shell is the hard covering of a snail or turtle.",
    ),
    "worm": (
        "A worm is malware that copies itself across networks.",
        "A worm is a soft animal that burrows through soil.",
    ),
    "spider": (
        "A spider is a bot that crawls and indexes websites.",
        "A spider is an arachnid that spins silk to catch flies.",
    ),
    "tree": (
        "A tree is a data structure of parent and child nodes.",
        "A tree is a tall plant where birds and squirrels nest.",
    ),
    "pandas": (
        "Pandas is a library for analysing tables of data.",
        "Pandas are bears that eat bamboo in China.",
    ),
    "branch": (
        "A branch is a separate line of commits in version control.",
        "A branch is a woody limb on which birds perch.",
    ),
    "kernel": (
        "A kernel is the core of an operating system.",
        "A kernel is the part of a nut that squirrels eat.",
    ),
    "cache": (
        "A cache keeps recent results in fast memory.",
        "A cache is a store of food that a jay hides for winter.",
    ),
    "stream": (
        "A stream is a sequence of bytes read from a file or socket.",
        "A stream is running water where trout and otters live.",
    ),
}
QUERIES = ["{}", "what is a {}", "define {}", "meaning of {}", "facts about {}", "explain {}"]
