"""Tagged text from a file to batches, entities and scores, however long it is."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support
from transformer_cases import WORDS, make_dls, make_learner, make_model, make_tokenizer, rows_of

from nlpdl import load_pretrained
from nlpdl.pretrained.entities.schemes import find_spans

TOKENS = [["in", "Paris", "London"], ["the", "cat", "sat"], ["no"]]
TAGS = [["O", "B-city", "I-city"], ["O", "B-pet", "O"], ["O"]]
TABLE = pd.DataFrame({"tokens": TOKENS, "tags": TAGS})
TEXTS = [" ".join(words) for words in TOKENS]
SPANS = [[[3, 15, "city"]], [[4, 7, "pet"]], []]
WORD_ROWS = TABLE.explode(["tokens", "tags"]).reset_index(names="sentence_id")
STUDIO = [
    {
        "data": {"text": text},
        "annotations": [
            {"result": [{"value": {"start": a, "end": b, "labels": [x]}} for a, b, x in spans]}
        ],
    }
    for text, spans in zip(TEXTS, SPANS, strict=True)
]
SPACY = [(text, {"entities": spans}) for text, spans in zip(TEXTS, SPANS, strict=True)]
CONLL = "in O\nParis B-city\nLondon I-city\n\nthe O\ncat B-pet\nsat O\n\nno O\n"
FILES = {
    "lists.csv": (TABLE.to_csv(index=False), {}),
    "lists.tsv": (TABLE.to_csv(index=False, sep="\t"), {}),
    "spaces.tsv": (TABLE.map(" ".join).to_csv(index=False, sep="\t"), {}),
    "commas.tsv": (TABLE.map(" ".join).to_csv(index=False), {}),
    "words.csv": (WORD_ROWS.to_csv(index=False), {}),
    "words.tsv": (WORD_ROWS.to_csv(index=False, sep="\t"), {}),
    "named.tsv": (WORD_ROWS.to_csv(sep="\t").replace("sentence_", "post_"), {"sentence_col": 1}),
    "a.conll": (CONLL, {}),
    "a.txt": (CONLL, {"encoding": "utf-16"}),
    "a.tsv": (CONLL.replace(" ", "\t"), {}),
    "doccano.jsonl": (
        pd.DataFrame({"text": TEXTS, "label": SPANS}).to_json(orient="records", lines=True),
        {"words_col": "text", "tags_col": "label"},
    ),
    "studio.json": (json.dumps(STUDIO), {"words_col": "text", "tags_col": "annotations"}),
    "spacy.json": (json.dumps(SPACY), {}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_and_file_gives_the_same_batches(name, tmp_path):
    content, options = FILES[name]
    (path := tmp_path / name).write_text(content, options.get("encoding", "utf-8"))
    dls = make_dls("tags", data=path, **options)
    assert list(dls.vocab) == ["B-city", "B-pet", "I-city", "O"]
    assert rows_of(dls.valid) == rows_of(make_dls("tags", data=TABLE).valid)


def test_forms_in_memory_and_a_folder_of_files(tmp_path):
    for number, sentences in enumerate(CONLL.split("\n\n")):
        (tmp_path / f"{number}.conll").write_text(sentences)
    expected = rows_of(make_dls("tags", data=TABLE).valid)
    for data in (SPACY, WORD_ROWS, WORD_ROWS.astype({"tags": "category"}), tmp_path):
        assert rows_of(make_dls("tags", data=data).valid) == expected


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (WORD_ROWS[["tokens", "tags"]], {}, "pass sentence_col="),
        (WORD_ROWS.replace("cat", None), {}, "in row 4, 'tokens' is missing"),
        (WORD_ROWS.replace("B-pet", "B-City"), {}, "in row 3, the tag 'B-City' may be typed"),
        (TABLE, {"classes": ["O", "B-city"]}, "in row 0, the tag 'I-city' is neither"),
        (TABLE.assign(tags=[*TAGS[:2], ""]), {}, "in row 2, 'tags' is missing"),
        (TABLE.assign(tokens=[TOKENS[0], ["a", "\u200b", "b"], ["c"]]), {}, "row 1, an entity"),
        (TABLE, {"tok": tf.ByT5Tokenizer()}, "a tokenizer that gives offsets"),
    ],
)
def test_doubt_is_an_error(data, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_dls("tags", data=data, **options)


@settings(deadline=None, max_examples=25)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=3), st.integers(3, 80), st.integers(1, 3))
def test_every_word_has_its_tag_once_on_any_number_of_ranks(lengths, max_len, n_ranks):
    numbers = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    words = [[WORDS[n % len(WORDS)] for n in row] for row in numbers]
    dls = make_dls("tags", data=pd.DataFrame({"tokens": words, "tags": numbers}), max_len=max_len)
    ranks = [dls.valid.new(rank=rank, world_size=n_ranks) for rank in range(n_ranks)]
    for loaders in ([dls.train], ranks):
        batches = [targets for dl in loaders for _, targets in dl]
        assert max(targets.shape[1] for targets in batches) <= max_len
        found = Counter(n for targets in batches for n in targets[targets >= 0].tolist())
        assert found == Counter(range(sum(lengths)))


@pytest.fixture(scope="module")
def documents():
    "Random tags of three kinds, on rows of which some are longer than a window."
    rng, tags = np.random.default_rng(0), ["O", "B-a", "I-a", "B-b", "E-b", "S-c"]
    lengths = [3, 150, 8, 60, 1]
    rows = [(rng.choice(WORDS, n).tolist(), rng.choice(tags, n).tolist()) for n in lengths]
    return pd.DataFrame(rows, columns=["tokens", "tags"])


@pytest.fixture(scope="module")
def tagger(documents):
    model = make_model("bert", "TokenClassification", num_labels=6)
    return make_learner("tags", model=model, data=documents, max_len=32)


def test_the_report_scores_the_entities_that_predict_gives(tagger, documents):
    true, predicted = set(), set()
    for row, (words, tags, found) in enumerate(tagger.predict_df(documents).to_numpy()):
        starts = np.cumsum([0, *(len(word) + 1 for word in words)])
        true |= {(x, row, starts[a], starts[b + 1] - 1) for x, a, b in find_spans(tags)}
        predicted |= {(x["entity_group"], row, x["start"], x["end"]) for x in found}
    sides = [[x[0] if x in side else "" for x in true | predicted] for side in (true, predicted)]
    report, options = tagger.report(), {"labels": ["a", "b", "c"], "zero_division": 0}
    expected = np.transpose(precision_recall_fscore_support(*sides, **options))
    assert true & predicted and np.allclose(report.loc[["a", "b", "c"]], expected)
    for kind in ("micro", "macro", "weighted"):
        scores = precision_recall_fscore_support(*sides, average=kind, **options)
        assert np.allclose(report.loc[f"{kind} avg"], [*scores[:3], len(true)])
    assert tagger.validate()[1] == pytest.approx(report.f1["micro avg"])


def test_a_prediction_depends_neither_on_its_batch_nor_on_saving(tagger, documents, tmp_path):
    def spans(rows):
        return [[(x["entity_group"], x["start"], x["end"]) for x in row] for row in rows]

    alone = spans(map(tagger.predict, documents.tokens))
    tagger.save_pretrained(tmp_path)
    for learn in (tagger, load_pretrained(tmp_path)):
        assert spans(learn.predict_df(documents).prediction) == alone


def test_files_to_tag(tagger, tmp_path):
    expected = [[x["word"] for x in tagger.predict(words)] for words in TOKENS]
    files = {"a.conll": CONLL, "a.txt": "\n".join(TEXTS), "a.csv": WORD_ROWS.to_csv()}
    files["b.txt"] = CONLL.replace("city", "a").replace("pet", "b")
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        found = tagger.predict_df(tmp_path / name).prediction
        assert [[x["word"] for x in row] for row in found] == expected


def test_tags_that_mark_no_entities_cover_every_word_of_a_long_text():
    table = pd.DataFrame({"tokens": [["cat", "sat"]], "tags": [["NOUN", "VERB"]]})
    learn, text = make_learner("tags", data=table, max_len=16), "the  unbelievable 猫犬 ran, " * 30
    found = learn.predict(text)
    assert [text[x["start"] : x["end"]] for x in found] == [
        "the",
        "unbelievable",
        *"猫犬",
        "ran",
        ",",
    ] * 30
    assert learn.metrics[0].name == "accuracy" and learn.report().support["NOUN"] == 1


def test_a_notebook_marks_entities_and_escapes_the_text():
    table = pd.DataFrame({"tokens": [["<i>", "New", "<York>"]], "tags": [["O", "B-<a>", "I-<a>"]]})
    dl = make_dls("tags", tok=make_tokenizer("roberta"), data=table).valid
    batch = dl.one_batch()
    html = dl.table(batch, batch[1].clamp(min=0) * 0, max_n=1)._repr_html_()
    assert "&lt;i&gt; <mark>New &lt;York&gt; <small><b>&lt;a&gt;</b></small></mark>" in html
    assert html.count("<mark>") == 1 + 3 and not any(x in html for x in ("<i>", "<a>", "<York>"))


def test_a_tagger_from_elsewhere_tokenizes_its_first_word_like_the_others(tmp_path):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "Ġ", "Ġa"]
    tok = tf.RobertaTokenizer({token: id for id, token in enumerate(tokens)}, [("Ġ", "a")])
    tok.save_pretrained(tmp_path)
    make_model("roberta", "TokenClassification").save_pretrained(tmp_path)
    learn = load_pretrained(tmp_path)
    assert learn.task.tokenizer.own.tokenize("a a") == ["Ġa", "Ġa"]
    # A folder with nlpdl.json keeps the tokenizer that it was trained with.
    learn.task.tokenizer.own = tok
    learn.save_pretrained(tmp_path / "own")
    assert load_pretrained(tmp_path / "own").task.tokenizer.own.tokenize("a a") == ["a", "Ġa"]
