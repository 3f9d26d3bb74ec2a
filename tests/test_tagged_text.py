"""Tag schemes, and tagged text in the forms and files that people have."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nlpdl.pretrained.entities.conll import read_conll
from nlpdl.pretrained.entities.forms import as_sentence
from nlpdl.pretrained.entities.schemes import TagScheme, doubtful_tag, find_spans


@pytest.mark.parametrize(
    "tags",
    [
        "B-a I-a I-a B-a O B-b",
        "I-a I-a I-a B-a O I-b",
        "I-a I-a E-a I-a O I-b",
        "B-a I-a E-a S-a O S-b",
        "B-a I-a L-a U-a O U-b",
        "B-a M-a E-a S-a O S-b",
        "B_a M_a E_a W_a O W_b",
        "b-a i-a i-a b-a o b-b",
        "a-B a-I a-I a-B O b-B",
    ],
)
def test_spans_in_every_scheme(tags):
    assert find_spans(tags.split()) == [("a", 0, 2), ("a", 3, 3), ("b", 5, 5)]


def test_tags_without_a_kind_or_without_a_place():
    assert find_spans(["B", "M", "E", "S"]) == [("", 0, 2), ("", 3, 3)]
    assert find_spans(["city", "city", "O", "name"]) == [("city", 0, 1), ("name", 3, 3)]
    speech = TagScheme(["N", "O", "S", "V"])
    assert not speech.marks_entities and not TagScheme([0, 1, 2]).marks_entities
    assert speech.spans(np.array([0, 0, 1])) == [("N", 0, 0), ("N", 1, 1), ("O", 2, 2)]
    assert find_spans([]) == []


def conll_chunks(tags):
    "The scorer's rule, word by word."
    chunks, before = [], "O-"
    for word, tag in enumerate(tags):
        if tag != "O":
            if tag[0] in "BS" or before[0] in "OES" or tag[2:] != before[2:]:
                chunks.append([tag[2:], word, word])
            chunks[-1][2] = word
        before = tag
    return list(map(tuple, chunks))


BIOES = ["O", *(f"{place}-{kind}" for place in "BIES" for kind in "ab")]


@given(st.lists(st.integers(0, len(BIOES) - 1), max_size=8))
def test_broken_sequences_are_cut_as_the_conll_scorer_cuts_them(ids):
    assert TagScheme(BIOES).spans(np.array(ids, int)) == conll_chunks([BIOES[id] for id in ids])


@pytest.mark.parametrize(
    "slip", ["B-loc", "I-loc", "b-LOC", "B_LOC", "o", "0", "BLOC", "LOC", "-", "B-", ""]
)
def test_a_slip_in_a_tag_is_noticed(slip):
    assert doubtful_tag(Counter({"O": 9, "B-LOC": 3, slip: 1}))[0] == slip


@pytest.mark.parametrize(
    "tags", ["O B-a I-a S-b", "B I O", "NN NNS . , : - -- `` PRP PRP$ -LRB-", "O city name"]
)
def test_ordinary_tags_raise_no_doubt(tags):
    assert doubtful_tag(Counter(tags.split())) is None


TEXT = "We  left New York."
STUDIO = {"start": 9, "end": 17, "text": "New York", "labels": ["city"]}


@pytest.mark.parametrize(
    "spans",
    [
        [[9, 17, "city"]],
        [(8, 17, "city "), (8, 17, "city")],
        "[(9, 17, 'city')]",
        np.array([np.array(["9", "17", "city"])]),
        [{"id": 1, "start_offset": 9, "end_offset": 17, "label": "city"}],
        [{"start": 9.0, "end": 17.0, "label": "city"}],
        {"entities": [[9, 17, "city"]]},
        [STUDIO],
        [
            {"was_cancelled": True, "result": []},
            {"result": [{"type": "labels", "value": STUDIO}, {"type": "relation"}]},
        ],
    ],
)
def test_spans_as_annotation_tools_give_them(spans):
    sentence = as_sentence(TEXT, spans)
    assert sentence.words == ["We", "left", "New", "York", "."]
    assert sentence.tags == ["O", "O", "B-city", "I-city", "O"]


@pytest.mark.parametrize(
    ("words", "tags", "cause"),
    [
        (TEXT, [[9, 16, "city"]], "'New Yor' is only a part of 'New York'.*partial_words="),
        (TEXT, [[9, 17, "city"], [13, 17, "name"]], "overlaps"),
        (TEXT, [[9, 99, "city"]], "marks no words"),
        (TEXT, [[2, 4, "city"]], "marks no words"),
        (TEXT, [[-9, 17, "city"]], "needs a start"),
        (TEXT, [STUDIO | {"labels": ["city", "state"]}], "one label"),
        (TEXT, [STUDIO | {"start": 4, "end": 8}], "'New York' points to 'left'"),
        (TEXT, [{"result": []}, {"result": []}], "2 annotations"),
        (TEXT, "O O", "4 words but 2 tags"),
        (["We", "left"], [[0, 2, "who"]], "need a text"),
        (["We", None], "O O", "neither a text nor a list of words"),
        (TEXT, {"cats": {}}, "not a list of tags"),
    ],
)
def test_a_faulty_row_is_refused(words, tags, cause):
    with pytest.raises(ValueError, match=cause):
        as_sentence(words, tags)


def test_a_span_can_be_widened_to_whole_words():
    assert as_sentence(TEXT, [[10, 16, "city"]], "expand").tags[2:] == ["B-city", "I-city", "O"]


@pytest.mark.parametrize("words", [["[", "it's", "]"], "[ it's ]", "['[' \"it's\" ']']"])
@pytest.mark.parametrize("tags", [np.array([0.0, 1, 0]), "0 1 0", "[0 1 0]", "[0, 1, 0]"])
def test_lists_in_cells(words, tags):
    sentence = as_sentence(words, tags)
    assert (sentence.words, sentence.tags) == (["[", "it's", "]"], ["0", "1", "0"])


def test_texts_without_spaces_are_split_into_characters():
    assert as_sentence("😀 iPad在東京で。ที่").words == ["😀", "iPad", *"在東京で。", "ที่"]
    assert as_sentence("在東京", [[1, 3, "city"]]).tags == ["O", "B-city", "I-city"]


@pytest.mark.parametrize(
    "content",
    [
        'Paris\tB-city\n"\tO\n\n#\tO\n#a\tO\n',
        '\ufeff-DOCSTART- -X- O\r\n\r\nParis NNP B-city\r\n"  VBD O \r\n \r\n\r\n# SYM O\n#a X O',
        'word\ttag\n# sent_id = 1\nParis\tB-city\t\n"\tO\n\t\n#\tO\n#a\tO\n\n\n',
        '# id 1\tfrom=web\nParis _ B-city\n" _ O\n\n# id 2\tfrom=web\n# _ O\n#a _ O\n',
        '#begin\n# one\nParis B-city\n" O\n\n# two\n# O\n#a O\n',
        'Token\tGold\nParis\tB-city\n""""\tO\n\nToken\tGold\n#\tO\n#a\tO\n',
        'id\tword\tlabel\tpos\n1\tParis\tB-city\tX\n2\t"\tO\tX\n\n1\t#\tO\tX\n2\t#a\tO\tX\n',
    ],
)
def test_conll_files_as_they_are_saved(content, tmp_path):
    (path := tmp_path / "train.txt").write_bytes(content.encode())
    expected = {"tokens": [["Paris", '"'], ["#", "#a"]], "tags": [["B-city", "O"], ["O", "O"]]}
    assert read_conll(path).equals(pd.DataFrame(expected))


def test_options_for_a_conll_file(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("Wort;Art\nKöln;NE\n;\nWord;NN\n".encode("cp1252"))
    table = read_conll(path, "wort", "art", encoding="cp1252", delimiter=";")
    assert table.to_numpy().tolist() == [[["Köln"], ["NE"]], [["Word"], ["NN"]]]
    path.write_text("Word\tNN\nup\tRP\n")
    assert read_conll(path, header=None).tokens[0] == ["Word", "up"]


def test_wnut17(data):
    files = [data / "wnut17" / name for name in ("wnut17train.conll", "emerging.dev.conll")]
    train, valid = map(read_conll, files)
    assert (len(train), len(valid)) == (3394, 1009)
    assert [table.tokens.map(len).sum() for table in (train, valid)] == [62_730, 15_733]
    assert sum(len(find_spans(tags)) for tags in train.tags) == 1975


def test_a_name_cannot_choose_among_columns_that_have_no_header(tmp_path):
    (path := tmp_path / "a.txt").write_text("Cats cat NNS O\nran run VBD O\n")
    for columns in ({"words": "lemma"}, {"tags": "pos"}):
        with pytest.raises(ValueError, match=r"no header.*'(lemma|pos)'.*position"):
            read_conll(path, **columns)
    assert read_conll(path, "Word", "ner_tags").equals(read_conll(path, 0, 3))
    path.write_text("Cats NNS\nran VBD\n")
    assert read_conll(path, "wort", "pos").equals(read_conll(path, 0, 1))


def test_an_io_tag_set_may_have_a_kind_of_one_letter():
    assert find_spans(["O", "X", "X", "O"]) == [("X", 1, 2)]
    assert TagScheme(["O", "X", "city"]).entity_kinds == ["X", "city"]
