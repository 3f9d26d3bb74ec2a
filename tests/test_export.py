"""Exported learners: what they hold, and that those of earlier releases still load."""

import pickle
import pickletools
import zipfile
from pathlib import Path

import fastai.text.all as stock
import pandas as pd
import pytest
from tokenizers import Tokenizer, models
from ulmfit_tools import TINY, items_of, made_up_reviews, tiny_classifier

from nlpdl import (
    Dialog,
    LanguageModelLoader,
    LanguageModelType,
    TextDataLoaders,
    Throughput,
    TokenAccuracy,
    TokenPerplexity,
    Turn,
    WindowLR,
    bilm_learner,
)

FORMATS = Path(__file__).parent / "formats"
REVIEWS = made_up_reviews()

# Users' files name these, so one that moves needs a line in `nlpdl.legacy.paths`.
STORED_NAMES = {
    "nlpdl.ulmfit.inputs JoinFields",
    "nlpdl.ulmfit.inputs ReadFile",
    "nlpdl.loaders.adapter.callback NlpdlCallback",
    "nlpdl.loaders.datasets BareIds",
    "nlpdl.loaders.language_model LanguageModelLoader",
    "nlpdl.loaders.language_model LanguageModelType",
    "nlpdl.loaders.numericalize Numericalize",
    "nlpdl.loaders.pipelines BulkLists",
    "nlpdl.loaders.token_budget TokenBudgetLoader",
    "nlpdl.ulmfit.bilm BiLMLearner",
    "nlpdl.ulmfit.bilm _BiLM",
    "nlpdl.ulmfit.bilm _DirectionPerplexity",
    "nlpdl.ulmfit.bilm _split_both",
    "nlpdl.text.tokenize Tokenize",
    "nlpdl.training.callbacks Throughput",
    "nlpdl.training.callbacks WindowLR",
    "nlpdl.training.metrics TokenAccuracy",
    "nlpdl.training.metrics TokenPerplexity",
}


def pickle_in(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))


def own_names(path):
    names = {name for code, name, _ in pickletools.genops(pickle_in(path)) if code.name == "GLOBAL"}
    assert not any("_make_function" in name for name in names)  # Bytecode suits one Python only.
    return {name for name in names if name.startswith("nlpdl")}


def load(name):
    with pytest.warns(UserWarning, match="pickle"):
        return stock.load_learner(FORMATS / name)


def test_exports_name_only_what_is_promised_to_stay(tmp_path):
    bare = LanguageModelLoader([range(50)], bs=2, seq_len=5)
    words = Tokenizer(models.WordLevel({"[UNK]": 0, "[PAD]": 1}, "[UNK]"))
    both = TextDataLoaders.from_df(
        REVIEWS, is_lm=True, bs=4, bptt=20, lm_type=LanguageModelType.BiLM
    )
    extras = {"metrics": [TokenAccuracy(), TokenPerplexity()], "cbs": [WindowLR(), Throughput()]}
    learners = [
        tiny_classifier(TextDataLoaders.from_df(REVIEWS, bs=4)),
        tiny_classifier(TextDataLoaders.from_df(REVIEWS, bs=4, tok_tfm=words)),
        bilm_learner(both, config=stock.awd_lstm_lm_config | TINY, **extras),
        stock.Learner(
            stock.DataLoaders(bare, bare), stock.nn.Embedding(50, 50), stock.CrossEntropyLossFlat()
        ),
    ]
    names = set()
    for learn in learners:
        learn.fit(1)
        learn.export(tmp_path / "export.pkl")
        names |= own_names(tmp_path / "export.pkl")
    assert names == STORED_NAMES


def test_an_export_holds_nothing_of_the_texts_but_the_vocab():
    def exported(df):
        return pickle.dumps(TextDataLoaders.from_df(df, bs=4, min_freq=2, max_vocab=20).new_empty())

    few = exported(REVIEWS.assign(review=[*REVIEWS.review[:-1], "hapaxlegomenon"]))
    assert b"hapaxlegomenon" not in few
    # One more byte for each of the 4,000 rows would show.
    assert len(exported(pd.concat([REVIEWS] * 100))) < len(few) + 500


def test_whole_loaders_pickle_too():
    dls = TextDataLoaders.from_df(REVIEWS, bs=4)
    again = pickle.loads(pickle.dumps(dls))
    assert items_of(again.valid_ds) == items_of(dls.valid_ds)
    assert again.one_batch()[0].equal(dls.one_batch()[0])


def test_a_classifier_of_version_1_loads():
    learn = load("classifier_v1.pkl")
    new = learn.dls.test_dl(pd.DataFrame({"review": ["A GREAT film!", "So dull."]}))
    assert new.decode_batch(new.one_batch())[0] == ("xxbos a xxup great film !",)
    assert learn.get_preds(dl=new)[0].argmax(1).tolist() == [1, 0]
    assert learn.predict("So dull.")[0] == "neg"


def test_a_language_model_of_version_1_loads():
    learn = load("language_model_v1.pkl")
    assert learn.predict("A GREAT", 2, temperature=0.1, no_bar=True) == "a GREAT film !"


def test_a_bidirectional_model_of_version_1_loads():
    learn = load("bidirectional_v1.pkl")
    assert learn.predict("a film", 3, temperature=1e-4) == "a film do n't i"
    assert learn.predict("a film", 3, temperature=1e-4, backwards=True) == "! < br a film"


def test_packed_loaders_of_version_1_load():
    new = load("packed_v1.pkl").dls.test_dl(["A GREAT film!", "Dull."])
    assert [part[0, :12].tolist() for part in new.one_batch()] == [
        [2, 25, 7, 33, 20, 11, 2, 8, 34, 27, 1, 1],
        [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 0, 0],
        [25, 7, 33, 20, 11, -100, 8, 34, 27, -100, -100, -100],
    ]


def test_a_hugging_face_classifier_of_version_1_loads():
    learn = load("huggingface_v1.pkl")
    new = learn.dls.test_dl(["A GREAT films!"])
    assert new.dataset[0][0].tolist() == [2, 7, 8, 5, 14, 13, 3]
    assert new.decode_batch(new.one_batch()) == [("[CLS] a great films! [SEP]",)]
    probabilities = learn.predict("A GREAT films!")[2].tolist()
    assert probabilities == pytest.approx([0.4327, 0.3634, 0.2039], abs=1e-4)


def test_a_tracker_of_version_1_loads():
    turns = [
        Turn(["thai food", "uh food"], [0.7, 0.2], "welcomemsg"),
        Turn(["in the north"], [0.9], "request area"),
    ]
    states = load("tracker_v1.pkl").track([Dialog("new", turns)])
    assert states == [[{"food": "thai"}, {"food": "thai", "area": "north"}]]


# Names that the releases' exports can hold although no sample does: those of rarer transforms, of
# base classes that users extend, and of what a user's own callback or loaders bring along.
NAMES_WITHOUT_A_SAMPLE = [
    "nlpdl.factories.labels ClassNames",
    "nlpdl.factories.text TextDataLoaders",
    "nlpdl.loaders.base Loader",
    "nlpdl.loaders.datasets BareIds",
    "nlpdl.loaders.datasets LostTokenizer",
    "nlpdl.loaders.datasets OptionalCategorize",
    "nlpdl.loaders.fields Field",
    "nlpdl.models.generation generate",
    "nlpdl.text.splitters.base Splitter",
    "nlpdl.text.splitters.huggingface HuggingFaceSplitter",
    "nlpdl.training.checkpoint Checkpoint",
]


@pytest.mark.parametrize("name", NAMES_WITHOUT_A_SAMPLE)
def test_pickle_finds_a_name_that_a_release_could_store(name):
    module, _, member = name.partition(" ")
    assert pickle.loads(f"c{module}\n{member}\n.".encode()).__name__ == member
