"""A large text in which new words keep coming, as they do in real ones."""

import random
import re
import string
from collections import Counter
from pathlib import Path

from benchmarks.harness import data_path, imdb_texts


def _respelled(word: str, rng: random.Random) -> str:
    "`word` with one of its small letters replaced, if it has any."
    places = [place for place, letter in enumerate(word) if letter in string.ascii_lowercase]
    if not places:
        return word
    place = rng.choice(places)
    return word[:place] + rng.choice(string.ascii_lowercase) + word[place + 1 :]


def write_large_text(path: Path, copies: int = 10) -> Path:
    """Write IMDB's reviews `copies` times, one to a line: 33 MB for each copy.

    Each later copy respells half of the words that occur only once. Ten copies have about
    3.6 times the distinct words of one.
    """
    rng = random.Random(0)
    words = (" \n".join(imdb_texts()) + " \n").split(" ")
    counts = Counter(words)
    rare = [place for place, word in enumerate(words) if counts[word] == 1]
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for copy in range(copies):
            changed = words.copy()
            for place in rng.sample(rare, len(rare) // 2 if copy else 0):
                changed[place] = _respelled(words[place], rng)
            file.write(" ".join(changed).replace(" \n", "\n"))
    return path


def chinese_texts(megabytes: int = 30) -> list[str]:
    "New reviews, each of ten clauses drawn at random from 2.5 MB of Chinese book reviews."
    reviews = data_path("tencentpretrain", "corpora", "book_review_cls.txt").read_text("utf-8")
    clauses = re.findall(r"[^\t\n，。]{2,}[，。]?", reviews)
    rng, texts, size = random.Random(0), [], 0
    while size < megabytes * 1e6:
        texts.append("".join(rng.choices(clauses, k=10)))
        size += len(texts[-1].encode())
    return texts
