"""`TextDataLoaders` and `TextBlock` beside fastai's, on made-up reviews."""

import inspect
from operator import attrgetter

import datasets
import fastai.text.all as stock
import pandas as pd
import polars
import pyarrow as pa
import pytest
import torch
from ulmfit_tools import (
    WORDS,
    assert_same_batches,
    assert_same_data,
    items_of,
    made_up_reviews,
    shown_html,
    shown_rows,
    tiny_classifier,
    tiny_lm,
)

from nlpdl import (
    LanguageModelLoader,
    LanguageModelType,
    TextBlock,
    TextDataLoaders,
    TokenBudgetLoader,
    Tokenize,
    Vocab,
    patch_fastai,
)
from nlpdl.text.splitters.base import Splitter

REVIEWS = made_up_reviews()
BY_NAME = {"text_col": "review", "label_col": "label", "valid_col": "is_valid", "bs": 4}


def from_df(df=REVIEWS, **options):
    return TextDataLoaders.from_df(df, **BY_NAME | options)


def served(loader):
    "The rows of one pass, without padding, in the order of the items."
    rows = [
        (x[x != 1].tolist(), *(y.tolist() for y in ys))
        for batch in loader
        for x, *ys in zip(*batch, strict=True)
    ]
    return [row for _, row in sorted(zip(loader.get_idxs(), rows, strict=True))]


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (getattr(our_class, name), getattr(their_class, name))
        for our_class, their_class, names in [
            (TextDataLoaders, stock.TextDataLoaders, ["from_df", "from_folder", "from_csv"]),
            (TextBlock, stock.TextBlock, ["__init__", "from_df", "from_folder"]),
        ]
        for name in names
    ],
)
def test_positional_arguments_are_fastais(ours, theirs):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"valid_col": None, "seed": 3, "valid_pct": 0.3},
        {"text_col": ["title", "review"], "backwards": True},
        {"label_col": "tags", "label_delim": " ", "y_block": stock.MultiCategoryBlock},
        {"label_col": "stars", "y_block": stock.RegressionBlock()},
        {
            "label_col": ["funny", "long"],
            "y_block": stock.MultiCategoryBlock(encoded=True, vocab=["funny", "long"]),
        },
        {"text_col": 0, "label_col": 5, "valid_col": 7, "tok_tfm": stock.BaseTokenizer()},
        {"text_vocab": ["xxunk", "xxpad", "film", "xxbos"], "tok_tfm": stock.WordTokenizer("fr")},
    ],
    ids=["seed", "fields", "multi", "regression", "encoded", "positions", "vocab"],
)
def test_from_df_equals_fastais(options):
    df = REVIEWS.set_axis(range(500, 100, -10))
    before = df.copy()
    ours = from_df(df, **options)
    pd.testing.assert_frame_equal(df, before)
    theirs = stock.TextDataLoaders.from_df(df, **BY_NAME | options)
    assert_same_data(ours, theirs)
    assert served(ours.valid) == items_of(theirs.valid_ds)
    assert type(ours.one_batch()[1]) is type(theirs.one_batch()[1])
    assert type(ours.loss_func) is type(theirs.loss_func) and stock.get_c(ours) == stock.get_c(
        theirs
    )


@pytest.mark.parametrize("get_x", [stock.ColReader("text"), attrgetter("text")])
def test_data_block_equals_fastais(get_x):
    def build(block_type):
        rules = [stock.fix_html, stock.lowercase]
        text = block_type.from_df(["title", "review"], min_freq=2, rules=rules, mark_fields=False)
        block = stock.DataBlock(
            (text, stock.CategoryBlock),
            get_x=get_x,
            get_y=stock.ColReader("label"),
            splitter=stock.RandomSplitter(seed=1),
        )
        return block.dataloaders(REVIEWS, bs=4, seq_len=80)

    ours = build(TextBlock)
    assert_same_data(ours, build(stock.TextBlock))
    assert all(x.shape[1] % 72 == 0 for x, _ in ours.train)


def test_edited_fastai_defaults_are_obeyed(monkeypatch):
    rules = [lambda text: text.replace("film", "xxfilm"), *stock.defaults.text_proc_rules]
    monkeypatch.setattr(stock.defaults, "text_proc_rules", rules)
    monkeypatch.setattr(stock.defaults, "text_spec_tok", [*stock.defaults.text_spec_tok, "xxfilm"])
    vocab = from_df(is_lm=True).vocab
    assert vocab[9] == "xxfilm" and "film" not in vocab


def test_fastais_tokenizer_transform_brings_its_rules():
    given = from_df(tok_tfm=stock.Tokenizer(stock.BaseTokenizer(), rules=[str.upper]))
    assert_same_data(given, from_df(tok_tfm=stock.BaseTokenizer(), rules=[str.upper]))
    assert "FILM" in given.vocab[0]


def test_batch_sizes_and_shuffling_are_fastais():
    options = {"val_bs": 3, "shuffle": False, "num_workers": 0}
    ours, theirs = from_df(**options), stock.TextDataLoaders.from_df(REVIEWS, **BY_NAME | options)
    for loader, expected in zip(ours, theirs, strict=True):
        assert [y.tolist() for _, y in loader] == [y.tolist() for _, y in expected]


@pytest.mark.parametrize(
    "tok_tfm, read",
    [
        (str.split, str),
        (lambda text: text.split(), str),
        (stock.noop, str.split),
        (None, str.split),
    ],
    ids=["method", "lambda", "noop", "None"],
)
def test_a_blocks_function_takes_one_item_as_in_fastai(tok_tfm, read):
    def build(block_type):
        block = stock.DataBlock(
            (block_type(tok_tfm), stock.CategoryBlock),
            get_x=lambda row: read(row.review),
            get_y=stock.ColReader("label"),
            splitter=stock.ColSplitter(),
        )
        return block.dataloaders(REVIEWS, bs=4)

    ours, theirs = build(TextBlock), build(stock.TextBlock)
    assert_same_data(ours, theirs)
    assert served(ours.valid) == items_of(theirs.valid_ds)


def test_rows_of_integers_that_are_no_texts_are_not_padded():
    block = stock.DataBlock(
        (TextBlock.from_df("review"), stock.TransformBlock),
        get_x=stock.ColReader("text"),
        get_y=lambda row: torch.tensor([row.funny, row.long]),
        splitter=stock.ColSplitter(),
    )
    targets = [target for _, target in served(block.dataloaders(REVIEWS, bs=4).valid)]
    assert targets == REVIEWS[REVIEWS.is_valid][["funny", "long"]].to_numpy().tolist()


def test_several_target_blocks():
    blocks = [stock.CategoryBlock, stock.RegressionBlock]
    dls = from_df(label_col=["label", "stars"], y_block=blocks)
    valid = REVIEWS[REVIEWS.is_valid]
    got = [(dls.vocab[1][label], stars) for _, label, stars in served(dls.valid)]
    assert got == list(zip(valid.label, valid.stars, strict=True))


def test_vocab_limits_are_obeyed():
    assert "word0" in from_df(is_lm=True).vocab
    assert "word0" not in from_df(is_lm=True, min_freq=5).vocab
    assert len(from_df(is_lm=True, max_vocab=12).vocab) == 16


def test_vocab_from_the_training_split_alone():
    dls = from_df(is_lm=True, vocab_from="train", valid_col=None, seed=0)
    alone = from_df(dls.train_ds.items, is_lm=True, valid_col=None, valid_pct=0)
    assert dls.vocab == alone.vocab != from_df(is_lm=True).vocab


def in_a_block(**options):
    text = TextBlock.from_df("review", **options)
    return stock.DataBlock(text, get_x=stock.ColReader("text"), splitter=stock.ColSplitter())


@pytest.mark.parametrize("build", [from_df, lambda **o: in_a_block(**o).dataloaders(REVIEWS, bs=4)])
def test_each_text_is_tokenized_once(build):
    seen = []
    dls = build(rules=[lambda text: seen.append(text) or text], n_workers=0)
    for loader in dls.train, dls.train, dls.valid, dls.valid.new(bs=2):
        list(loader)
    dls.valid_ds[3]
    # fastai runs the first item through the pipeline once more, to learn its types.
    assert sorted(seen) == sorted([*REVIEWS.review, REVIEWS.review[0]])


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"min_frq": 1}, TypeError, "min_frq"),
        ({"is_lm": True, "sq_len": 1}, TypeError, "sq_len"),
        (
            {"is_lm": True, "backwards": True, "lm_type": LanguageModelType.BwdLM},
            ValueError,
            "only one",
        ),
        ({"is_lm": True, "bptt": 20, "seq_len": 30}, ValueError, "only one"),
        ({"text_vocab": []}, ValueError, "empty"),
        ({"text_vocab": "vocab.txt"}, TypeError, "Vocab.load"),
        ({"bptt": 20}, ValueError, "is_lm=True"),
        ({"is_lm": True, "max_tokens": 500}, ValueError, "max_tokens"),
        ({"vocab_from": "valid"}, ValueError, "vocab_from"),
        ({"text_col": "body"}, (KeyError, ValueError), "review"),
        ({"valid_col": "label"}, ValueError, "label"),
        ({"label_col": None}, ValueError, "is_lm=True"),
        ({"valid_col": None, "valid_pct": 1}, ValueError, "training split"),
        ({"tok_tfm": Tokenize(), "rules": []}, ValueError, "Tokenize"),
    ],
)
def test_bad_settings_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        from_df(**options)


def test_new_keywords_reach_the_loaders():
    both = from_df(is_lm=True, lm_type=LanguageModelType.BiLM, bptt=20)
    shapes = {tuple(x.shape) for x, _ in both.train}
    assert len(shapes) > 2 and {(rows, sides) for rows, _, sides in shapes} == {(4, 2)}
    many = pd.concat([REVIEWS] * 5)
    budget = TextDataLoaders.from_df(many, text_col="title", max_tokens=72 * 100)
    assert max(len(x) for x, _ in budget.train) == 100
    assert max(len(x) for x, _ in from_df(many, max_tokens=72 * 100).train) == 4


@pytest.mark.parametrize("is_lm", [False, True])
def test_workers_pinning_and_device(is_lm):
    plain, with_workers = (from_df(is_lm=is_lm, seed=0, num_workers=n) for n in (0, 2))
    assert_same_batches(with_workers.train, plain.train)
    assert with_workers.valid.fake_l.num_workers == 2
    pinned = from_df(is_lm=is_lm, pin_memory=True, device="cpu")
    assert pinned.valid.pin_memory
    assert next(iter(pinned.valid))[0].is_pinned() == torch.cuda.is_available()
    elsewhere = from_df(is_lm=is_lm, device="meta")
    assert {tensor.device.type for loader in elsewhere for tensor in next(iter(loader))} == {"meta"}


def test_item_and_batch_transforms_run_in_every_epoch():
    class Mask(stock.Transform):
        split_idx = 0

        def encodes(self, x: stock.TensorText):
            return torch.where(torch.rand(x.shape) < 0.5, 8, x)

    for keyword in "after_item", "after_batch":
        dls = from_df(shuffle=False, **{keyword: Mask()})
        assert served(dls.train) != served(dls.train)
        assert served(dls.valid) == items_of(dls.valid_ds)


def test_new_data_gets_the_training_tokens():
    df = REVIEWS.assign(review=REVIEWS.review + "<br /> the end")
    dls, valid = from_df(df), df[df.is_valid]
    expected = [(ids,) for ids, _ in items_of(dls.valid_ds)]
    assert dls.vocab[0].index("\n▁") in expected[0][0]
    renamed = pd.DataFrame({"id": 0, "text": valid.review})
    tokenized = renamed.assign(text=[Tokenize()(text) for text in valid.review])
    for items in valid[["stars", "review"]], renamed, tokenized, valid.review, list(valid.review):
        assert served(dls.test_dl(items)) == expected
    assert served(dls.test_dl(valid, with_labels=True)) == items_of(dls.valid_ds)
    assert dls.valid.items.review.tolist() == valid.review.tolist()


@pytest.mark.parametrize("column", ["review", "label"])
def test_a_missing_value_names_its_row_or_is_skipped(column):
    df = REVIEWS.copy()
    df.loc[[6, 9], column] = None
    with pytest.raises(ValueError, match=f"row 6.*{column}|{column}.*row 6"):
        from_df(df)
    with pytest.warns(UserWarning, match="2"):
        skipped = from_df(df, missing="skip")
    assert_same_data(skipped, from_df(REVIEWS.drop([6, 9])))


def test_a_missing_text_names_its_row_in_a_block_and_in_new_data():
    df = REVIEWS.assign(review=REVIEWS.review.mask(REVIEWS.index == 6))
    with pytest.raises(ValueError, match="row 6"):
        stock.DataBlock(TextBlock.from_df("review"), get_x=stock.ColReader("text")).datasets(df)
    with pytest.raises((TypeError, ValueError), match="row 1"):
        from_df().test_dl(["Fine.", None, ""])


def test_odd_texts_are_texts():
    df = REVIEWS.astype({"review": object})
    df.loc[:3, "review"] = ["", "a\0b", "😀", 7]
    dls = from_df(df, is_lm=True, min_freq=1)
    assert {"a\0b", "7"} <= set(dls.vocab) and dls.train_ds[0][0].tolist() == [2]
    df.loc[5, "review"] = "lone \ud800"
    with pytest.raises(ValueError, match="row 5"):
        from_df(df)


def test_markup_is_shown_as_text():
    script = "<script>alert(1)</script>"
    df = REVIEWS.assign(review=script + " " + REVIEWS.title, label=["<b>", script] * 20)
    options = {"tok_tfm": "space", "special_toks": ["xxunk", "xxpad"], "seq_len": 8}
    lm, classifier = (
        tiny_lm(from_df(df, is_lm=True, **options)),
        tiny_classifier(from_df(df, **options)),
    )
    top_losses = stock.Interpretation.from_learner(classifier).plot_top_losses
    shows = lm.dls.show_batch, lm.show_results, classifier.dls.show_batch, classifier.show_results
    for show in *shows, lambda: top_losses(3):
        page = shown_html(show)
        assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page


@pytest.mark.parametrize(
    "options",
    [
        {"label_col": "tags", "label_delim": " "},
        {"label_col": "stars", "y_block": stock.RegressionBlock},
    ],
)
def test_other_targets_train_predict_and_show(options):
    learn = tiny_classifier(from_df(**options))
    learn.fit(1)
    assert learn.predict("A GREAT film")[2].shape == (stock.get_c(learn.dls),)
    assert [len(row) for row in shown_rows(learn.show_results, max_n=2)] == [3, 3]


def test_source_and_target_blocks_have_their_own_widths():
    blocks = TextBlock.from_df("review", seq_len=8), TextBlock.from_df("title", seq_len=8)
    block = stock.DataBlock(blocks, get_x=stock.ColReader("text"), get_y=stock.ColReader("text"))
    x, y = block.dataloaders(REVIEWS, bs=4).valid.one_batch()
    assert y.shape[1] <= 16 < x.shape[1]


@pytest.mark.parametrize("n_inp", [1, 2])
def test_two_blocks_pad_with_their_own_tokens(n_inp):
    vocabs = ["<pad>", "<unk>", "a", "b"], ["<unk>", "b", "<pad>", "a"]
    blocks = [TextBlock("space", vocab, seq_len=4) for vocab in vocabs]
    block = stock.DataBlock(blocks, n_inp=n_inp, splitter=stock.EndSplitter())
    loader = block.dataloaders(["a b c"] * 5, bs=2).valid
    assert [part.tolist() for part in loader.one_batch()] == [[[2, 3, 1, 0]], [[3, 1, 0, 2]]]
    assert shown_rows(loader.show_batch) == [["a b <unk>"] * 2]


def test_a_blocks_budget_has_no_cap_on_rows():
    text = TextBlock.from_df("title", max_tokens=72 * 100)
    dls = stock.DataBlock(text, get_x=stock.ColReader("text")).dataloaders(pd.concat([REVIEWS] * 5))
    assert max(len(x) for (x,) in dls.train) == 100


@pytest.mark.parametrize(
    "options, pad_idx",
    [
        ({"text_vocab": Vocab(["<pad>", "<unk>", "film"])}, 0),
        ({"text_vocab": ["<pad>", "<unk>", "film"]}, 0),
        ({"text_vocab": ["_unk_", "_pad_", "film"]}, 1),
        ({"special_toks": ["xxunk", "xxbos", "xxpad"]}, 2),
        ({"text_vocab": ["xxunk", "film", "spare"], "pad_idx": 2}, 2),
    ],
)
def test_texts_are_padded_with_the_vocabs_own_token(options, pad_idx):
    x, _ = from_df(text_col="title", **options).valid.one_batch()
    assert x[:, -1].tolist() == [pad_idx] * 4


@pytest.mark.parametrize("options", [{"text_vocab": ["xxunk", "film"]}, {"special_toks": []}])
def test_a_word_never_serves_as_padding(options):
    with pytest.raises(ValueError, match="pad_idx="):
        from_df(**options)


class Learning:
    "A tokenizer that keeps only the words which `setup` saw."

    def setup(self, texts, rules):
        self.known = {word for text in texts for word in text.split()}

    def __call__(self, texts):
        return ([word for word in text.split() if word in self.known] for text in texts)


def test_a_tokenizer_is_fitted_once():
    class Counting(Learning):
        sizes = []

        def setup(self, texts, rules):
            self.sizes.append(len(texts))
            super().setup(texts, rules)

    list(from_df(tok_tfm=Counting(), rules=[]).test_dl(["the film", "a story"]))
    assert Counting.sizes == [len(REVIEWS)]


def test_a_tokenizer_learns_from_the_training_texts_and_not_from_new_ones():
    dls = from_df(tok_tfm=Learning(), rules=[])
    assert served(dls.test_dl(["the new film"])) == served(dls.test_dl(["the film"]))
    assert served(dls.test_dl(["word0"])) == [([dls.vocab[0].index("word0")],)]


def stock_block(is_lm, **options):
    text = stock.TextBlock.from_df("review", is_lm=is_lm, n_workers=0)
    return stock.DataBlock(
        text if is_lm else (text, stock.CategoryBlock),
        get_x=stock.ColReader("text"),
        get_y=None if is_lm else stock.ColReader("label"),
        splitter=stock.ColSplitter(),
        **options,
    )


def test_dl_type_with_fastais_own_blocks():
    dls = stock_block(True, dl_type=LanguageModelLoader).dataloaders(REVIEWS, bs=4)
    assert_same_batches(dls.valid, stock_block(True).dataloaders(REVIEWS, bs=4).valid)
    assert tiny_lm(dls).predict("the film", 2, no_bar=True).startswith("the film")

    dls = stock_block(False, dl_type=TokenBudgetLoader).dataloaders(REVIEWS, bs=4)
    assert isinstance(dls.valid, TokenBudgetLoader) and served(dls.valid) == items_of(dls.valid_ds)
    learn = tiny_classifier(dls)
    learn.fit(1)
    alone = learn.predict(REVIEWS.review[1])[2]
    assert alone.tolist() == pytest.approx(learn.get_preds()[0][0].tolist(), abs=1e-5)
    assert len(shown_rows(stock.Interpretation.from_learner(learn).plot_top_losses, 6)) == 6


def test_fastais_loaders_with_our_block():
    dls = from_df(is_lm=True, dl_type=stock.LMDataLoader)
    assert type(dls.valid) is stock.LMDataLoader
    assert_same_batches(from_df(is_lm=True).valid, dls.valid)


def test_patch_fastai_and_undo():
    with pytest.raises(ZeroDivisionError), patch_fastai():
        with patch_fastai():
            assert stock_block(False).dl_type is stock.SortedDL
        patched = stock.TextDataLoaders.from_df(REVIEWS, is_lm=True, **BY_NAME)
        raise ZeroDivisionError
    unpatched = stock_block(True).dataloaders(REVIEWS, bs=4)
    assert (type(patched.train), type(unpatched.train)) == (LanguageModelLoader, stock.LMDataLoader)
    assert_same_batches(patched.valid, unpatched.valid)


def test_undo_after_patching_twice():
    patch_fastai()
    assert stock_block(True).dl_type is LanguageModelLoader
    patch_fastai().undo()
    assert stock_block(True).dl_type is stock.LMDataLoader


def test_interpretation_of_other_loaders_is_fastais():
    from_df()
    dls = stock_block(False).dataloaders(REVIEWS, bs=16, drop_last=False, num_workers=0)
    interpretation = stock.Interpretation.from_learner(tiny_classifier(dls))
    inputs = interpretation[[0, 1, 2]][0]
    lengths = [len(dls.valid_ds[row][0]) for row in range(3)]
    assert lengths != sorted(lengths, reverse=True) == (inputs != 1).sum(1).tolist()


def test_a_data_blocks_lists_keep_their_class():
    assert type(in_a_block().datasets(REVIEWS).tls[0]) is stock.TfmdLists


def test_a_getter_that_stops_is_an_error():
    def first_word(row):
        return next(iter(row.title.split()[: int(row.name != 10)]))

    for getters in {"get_x": first_word}, {"get_x": attrgetter("title"), "get_y": first_word}:
        blocks = [TextBlock("space"), stock.CategoryBlock(WORDS.split())][: len(getters)]
        with pytest.raises(RuntimeError, match="first_word raised StopIteration on item"):
            stock.DataBlock(blocks, **getters).dataloaders(REVIEWS, bs=4)


@pytest.mark.parametrize(
    "convert", [polars.from_pandas, pa.Table.from_pandas, datasets.Dataset.from_pandas]
)
def test_other_tables_serve_as_a_data_frame_does(convert):
    dls = from_df(convert(REVIEWS))
    assert_same_data(dls, from_df())
    valid = convert(REVIEWS[REVIEWS.is_valid].reset_index(drop=True))
    assert served(dls.test_dl(valid, with_labels=True)) == items_of(dls.valid_ds)


def test_class_labels_keep_their_names_and_ids():
    classes = datasets.ClassLabel(names=["pos", "unused", "neg"])
    rows = {"text": ["a", "b"] * 5, "one": [2, 0] * 5, "many": [[2], [0, 2]] * 5}
    table = datasets.Dataset.from_dict(rows).cast_column("one", classes)
    table = table.cast_column("many", datasets.Sequence(classes))
    for column, first in ("one", 2), ("many", [0, 0, 1]):
        dls = TextDataLoaders.from_df(table, label_col=column, splitter=stock.EndSplitter(), bs=2)
        assert list(dls.vocab[1]) == classes.names and items_of(dls.train_ds)[0][1] == first
        new = dls.test_dl(table.select([8, 9]), with_labels=True)
        assert served(new) == items_of(dls.valid_ds)


def test_columns_of_flags_are_a_class_each():
    columns = ["funny", "long"]
    dls = from_df(label_col=columns)
    assert list(dls.vocab[1]) == columns
    assert [y for _, y in served(dls.valid)] == REVIEWS[REVIEWS.is_valid][columns].values.tolist()


def test_regression_on_several_columns_keeps_gaps():
    df = REVIEWS.assign(stars=REVIEWS.stars.astype("Float64").mask(REVIEWS.index == 1))
    options = {"label_col": ["long", "stars"], "y_block": stock.RegressionBlock(2)}
    with pytest.warns(UserWarning, match=r"missing targets stay as NaN \(1 in all\)"):
        dls = from_df(df, **options)
    assert dls.valid_ds[0][1].isnan().tolist() == [False, True]
    with pytest.warns(UserWarning, match="skip"):
        assert len(from_df(df, missing="skip", **options).valid_ds) == 9
    with pytest.raises(ValueError, match="row 1"):
        from_df(df, label_col="stars", y_block=stock.RegressionBlock)


def test_a_tables_lists_are_labels_and_never_texts():
    table = polars.from_pandas(REVIEWS.assign(tags=REVIEWS.tags.str.split()))
    assert_same_data(from_df(table, label_col="tags"), from_df(label_col="tags", label_delim=" "))
    with pytest.raises(TypeError, match="row 0"):
        from_df(table, text_col="tags")


def test_new_texts_are_not_looked_up_as_files(tmp_path, recwarn):
    (tmp_path / "notes.txt").write_text("A fine film.")
    assert len(from_df().test_dl([str(tmp_path / "*.txt")]).dataset) == 1
    assert not [warning for warning in recwarn if "names files" in str(warning.message)]


def test_padding_follows_a_vocab_that_comes_from_fitting():
    class Words(Splitter):
        needs_fit = True

        def split(self, text):
            return text.split()

        def fit(self, texts):
            words = sorted({word for text in texts for word in text.split()})
            self.vocab = Vocab(["<unk>", *words, "<pad>"])

    dls = from_df(tok_tfm=Words())
    assert dls.train.pad_idx == dls.valid.pad_idx == dls.vocab[0].index("<pad>") > 1


@pytest.mark.parametrize("rows", [[[0, 1, 0], [1, 0, 1]], [[0.5, 1.0], [2.0, 0.25]]])
def test_a_column_of_flags_or_scores_keeps_its_values(rows):
    dls = from_df(REVIEWS.assign(label=[rows[i % 2] for i in range(len(REVIEWS))]))
    assert [y for _, y in served(dls.valid)] == dls.valid.items.label.tolist()
