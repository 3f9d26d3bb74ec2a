"""Texts aimed at the kernels that take stems out of words and put them into tokens."""

import random

_STEMS = [
    "word",
    "ab",
    "sax",
    "longerthaneight",
    "longerthaneighty",
    "no",
    "xyzzy",
    "com",
    "ab" * 14,
]
_SPECIAL = ["qz", "aqz", "q", "z", "a", "i", "s", "t", "sooo", "br", "amp", "camp", "nbsp", "quot"]
_SPECIAL += ["unk", "lt", "n", "km", "us", "mr", "don", "he", "gonna", "xxrep", "xxwrep", "xxbos"]
_MARKS = [*".,.,--''\"()!?:;/#\\<>@*%+=~[]", "'s", "...", "!!!", "--", "://", "<br />", ":)"]
_RARE = [*"&$_37é’\xa0\0\x1c", "333", "#39;", " @-@ ", " @.@ ", "<unk>", " />", "10"]
_GAPS = [*[" "] * 12, "\n", "  ", "\t", "<br />", "<br /><br />", " / "]


def _in_some_case(run, rng):
    mixed = "".join(rng.choice([letter, letter.upper()]) for letter in run)
    return rng.choice([run, run, run, run.capitalize(), run.upper(), mixed])


def texts_of_stems(count, seed, names=()):
    "`names` are further runs of letters, such as those in a language's special cases."
    rng, special = random.Random(seed), [_SPECIAL, list(names) or _SPECIAL]

    def text():
        # Few runs, so that neighbours often repeat.
        runs = [*rng.sample(_STEMS, rng.randint(1, 4)), rng.choice(rng.choice(special))]
        runs = [_in_some_case(run, rng) for run in runs]
        parts = []
        for _ in range(rng.randint(1, 9)):
            pools = rng.choices([_GAPS, _MARKS, _RARE], [10, 9, 1], k=rng.choice([1, 1, 2, 3]))
            parts += [rng.choice(runs), *map(rng.choice, pools)]
        return "".join(parts[rng.randrange(2) : len(parts) - rng.randrange(2)])

    return [text() for _ in range(count)]
