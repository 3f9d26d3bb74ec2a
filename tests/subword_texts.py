"""Texts aimed at the joins between words, for the tests of subword tokenizers."""

import random

_CHARACTERS = "abZ19.,'-<>[]`\t\n\r\0\x1f\x7f\x85\xa0\xad´¨é\u0301\u0600\u0d4e\u200b\u200d\u2003"
_WIDE = "\u2028\u3000▁\ufffd\ufeff好ｶﾞﷺΣİſ😀🏻ि"
_WORDS = ["'s", "''", "the", "<mask>", "[SEP]", "</s>", "＜/s＞", "<|endoftext|>", "<extra_id_1>"]


def awkward_texts(count, extra=()):
    rng, parts = random.Random(0), [*_CHARACTERS, *_WIDE, *_WORDS, *" " * 25, *extra]
    return ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(count)]


def ids_of(batch):
    offsets = batch.offsets
    return [
        batch.ids[start:stop].tolist() for start, stop in zip(offsets, offsets[1:], strict=False)
    ]
