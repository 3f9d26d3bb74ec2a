"""Helpers for the tests of corpora and stores."""

import random


def sentences(n, seed=0):
    "Short texts with common and rare words, capitals and punctuation."
    rng = random.Random(seed)
    words = [f"w{i}" for i in range(2000)] + ["Café", "DON'T", "(yes)", "so..."] * 50
    return [" ".join(rng.choices(words, k=rng.randrange(1, 20))) for _ in range(n)]


def as_lists(corpus):
    return [doc.tolist() for doc in corpus]


def store_files(folder):
    "The content of each visible file of a store."
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}
