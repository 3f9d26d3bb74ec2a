"""`from_folder` beside fastai's, and the idioms of fastai's tutorials and book."""

import os
from functools import partial
from operator import attrgetter

import fastai.text.all as stock
import pytest
from ulmfit_tools import (
    assert_same_batches,
    assert_same_data,
    items_of,
    made_up_reviews,
    shown_rows,
    tiny_classifier,
    tiny_lm,
)

from nlpdl import LanguageModelLoader, Numericalize, TextBlock, TextDataLoaders

REVIEWS = made_up_reviews()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def write_reviews(path, reviews=REVIEWS, encode=str.encode):
    "Lay the reviews out as IMDB's are."
    for row, review in reviews.iterrows():
        split = "test" if review.is_valid else "train"
        write(path / split / review.label / f"{row}.txt", encode(review.review))
    write(path / "unsup" / "0.txt", encode("zebra , zebra , zebra"))
    return path


@pytest.fixture
def folder(tmp_path):
    return write_reviews(tmp_path / "imdb")


def from_folder(path, **options):
    return TextDataLoaders.from_folder(path, **{"valid": "test", "bs": 4} | options)


def by_name(dataset):
    return dict(zip(map(attrgetter("name"), dataset.items), items_of(dataset), strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backwards": True, "vocab": ["pos", "neg", "mixed", "none"]},
        {"is_lm": True, "valid_pct": 0.3, "seed": 5},
        {"splitter": stock.EndSplitter(0.25), "text_vocab": ["xxunk", "xxpad", "film"]},
    ],
    ids=["plain", "backwards", "seed", "splitter"],
)
def test_from_folder_equals_fastais_given_the_same_order(folder, monkeypatch, options):
    def sorted_walk(*args, walk=os.walk, **kwargs):
        for root, folders, files in walk(*args, **kwargs):
            folders.sort()
            yield root, folders, sorted(files)

    def in_order(*args, tokenize=stock.parallel_tokenize, **kwargs):
        return tokenize(*args, **kwargs | {"n_workers": 0})

    # fastai's ties depend on the file system, and on which of its workers finishes first.
    monkeypatch.setattr(os, "walk", sorted_walk)
    monkeypatch.setattr("fastai.text.core.parallel_tokenize", in_order)
    ours = from_folder(folder, **options)
    assert os.listdir(folder.parent) == ["imdb"]
    theirs = stock.TextDataLoaders.from_folder(folder, valid="test", bs=4, **options)
    assert_same_data(ours, theirs)
    assert list(ours.valid_ds.items) == list(theirs.valid_ds.items) and ours.path == theirs.path


def test_the_order_in_which_files_were_made_does_not_matter(folder, tmp_path):
    other = write_reviews(tmp_path / "other", REVIEWS[::-1])
    ours, again = (from_folder(path, valid_pct=0.2, seed=1, is_lm=True) for path in (folder, other))
    assert_same_data(ours, again)
    assert from_folder(folder).train_ds.items == sorted(folder.glob("train/*/*.txt"))


def test_the_vocab_counts_every_file_or_the_training_split(folder, monkeypatch):
    monkeypatch.chdir(folder)
    everything, train = from_folder(".").vocab[0], from_folder(".", vocab_from="train").vocab[0]
    assert {"zebra", "word0", "word1"} <= set(everything)
    assert {"zebra", "word0", "word1"} & set(train) == {"word1"}


@pytest.mark.parametrize("stored", [False, True])
def test_an_edited_file_or_setting_gives_new_tokens(folder, tmp_path, stored):
    def first_text(**options):
        dls = from_folder(folder, output_dir=tmp_path / "store" if stored else None, **options)
        return dls.train_ds.decode(dls.train_ds[0])[0]

    file = from_folder(folder).train_ds.items[0]
    write(file, "the film")
    assert first_text() == "xxbos the film"
    write(file, "a Dull story")
    assert first_text() == "xxbos a xxmaj dull story"
    assert first_text(rules=[str.upper], min_freq=1) == "A DULL STORY"


def test_a_store_spares_tokenizing_whatever_the_limits(folder, tmp_path):
    store = tmp_path / "store"
    assert_same_data(from_folder(folder, output_dir=store), from_folder(folder))
    written = {file: file.stat().st_mtime_ns for file in store.glob("[!.]*")}
    for options in (
        {"min_freq": 5, "vocab_from": "train"},
        {"text_vocab": ["xxunk", "xxpad", "film"]},
    ):
        stored = from_folder(folder, output_dir=store, **options)
        assert_same_data(stored, from_folder(folder, **options))
    assert written and written == {file: file.stat().st_mtime_ns for file in store.glob("[!.]*")}


def test_a_store_of_the_users_own_rules_is_reused_only_under_its_key(folder, tmp_path):
    def n_tokenized(**options):
        seen = []
        rules = [lambda text: seen.append(text) or text]
        from_folder(folder, output_dir=tmp_path / "store", rules=rules, n_workers=0, **options)
        return len(seen) - 1  # fastai runs one item more, to learn its types.

    assert [n_tokenized(cache_key=key) for key in (None, None, "a", "a")] == [41, 41, 41, 0]


def test_files_without_a_label_are_counted_and_deeper_ones_refused(folder):
    expected = from_folder(folder)
    write(folder / "train" / "urls.txt", "")
    write(folder / "train" / "pos" / ".ipynb_checkpoints" / "0-checkpoint.txt", "the the the")
    with pytest.warns(UserWarning, match="left out 1 of 41 files.*urls.txt"):
        dls = from_folder(folder)
    assert dls.vocab[1] == ["mixed", "neg", "pos"]
    assert by_name(dls.train_ds).keys() == by_name(expected.train_ds).keys()
    write(folder / "train" / "pos" / "more" / "0.txt", "A fine film.")
    with pytest.raises(ValueError, match="0.txt is deeper than train/LABEL/NAME"):
        from_folder(folder)


def test_a_language_model_needs_no_label_folders(tmp_path):
    for row, review in REVIEWS.iterrows():
        write(tmp_path / ("valid" if review.is_valid else "train") / f"{row}.md", review.review)
    dls = TextDataLoaders.from_folder(tmp_path, is_lm=True, bs=4, extensions=[".md"])
    assert (len(dls.train_ds), len(dls.valid_ds)) == (30, 10) and "word0" in dls.vocab


def test_several_training_folders(folder):
    write(folder / "more" / "pos" / "0.txt", "the film")
    dls = from_folder(folder, train=["train", "more"])
    assert (len(dls.train_ds), len(dls.valid_ds)) == (31, 10)


def test_the_vocab_counts_every_file_also_if_a_getter_reads_the_items(folder):
    def build(**getter):
        block = TextBlock.from_folder(folder, is_lm=True)
        files = stock.get_text_files(folder / "train")
        return stock.DataBlock(block, splitter=stock.EndSplitter(), **getter).datasets(files)

    read, named = build(get_x=lambda file: file.read_text()), build()
    assert "zebra" in read.vocab and read.vocab == named.vocab
    assert items_of(read) == items_of(named)


def test_a_missing_folder_is_named(folder):
    with pytest.raises(FileNotFoundError, match="no folder 'training'.*valid_pct="):
        from_folder(folder, train="training")
    with pytest.raises(FileNotFoundError, match=r"no file with extensions='\.md'.*imdb"):
        from_folder(folder, extensions=".md")


def test_a_path_may_start_at_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert from_folder("~/imdb").path == folder


def test_files_as_people_save_them(tmp_path):
    reviews = REVIEWS.assign(review=REVIEWS.review + "\ncafé")
    clean = from_folder(write_reviews(tmp_path / "clean", reviews))
    windows = write_reviews(
        tmp_path / "windows", reviews, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert_same_data(from_folder(windows), clean)

    old = write_reviews(tmp_path / "old", reviews, lambda text: text.encode("cp1252"))
    with pytest.raises(ValueError, match=r"\.txt isn't UTF-8.*encoding="):
        from_folder(old)
    dls = from_folder(old, encoding="cp1252")
    assert_same_data(dls, clean)
    assert items_of(dls.test_dl(dls.valid_ds.items, with_labels=True).dataset) == items_of(
        clean.valid_ds
    )


def test_the_books_ulmfit_chapter(folder):
    get_imdb = partial(stock.get_text_files, folders=["train", "test", "unsup"])
    dls_lm = stock.DataBlock(
        blocks=TextBlock.from_folder(folder, is_lm=True),
        get_items=get_imdb,
        splitter=stock.RandomSplitter(0.3, seed=0),
    ).dataloaders(folder, path=folder, bs=4, seq_len=80)
    assert (
        dls_lm.one_batch()[0].shape == (4, 80) and len(shown_rows(dls_lm.show_batch, max_n=2)) == 2
    )
    learn = tiny_lm(dls_lm, metrics=[stock.accuracy, stock.Perplexity()])
    learn.fit_one_cycle(1, 2e-2)
    learn.save("1epoch")
    learn.load("1epoch").save_encoder("finetuned")
    assert learn.predict("the film", 4, temperature=0.75, no_bar=True).startswith("the film ")

    dls = stock.DataBlock(
        blocks=(TextBlock.from_folder(folder, vocab=dls_lm.vocab), stock.CategoryBlock),
        get_y=stock.parent_label,
        get_items=partial(stock.get_text_files, folders=["train", "test"]),
        splitter=stock.GrandparentSplitter(valid_name="test"),
    ).dataloaders(folder, path=folder, bs=4, seq_len=72)
    assert by_name(dls.valid_ds) == by_name(from_folder(folder).valid_ds)
    learn = tiny_classifier(dls, metrics=stock.accuracy).load_encoder("finetuned")
    learn.freeze_to(-2)
    learn.fit_one_cycle(1, slice(1e-3, 1e-2))
    file = dls.valid_ds.items[0]
    assert learn.predict(file)[2].equal(learn.predict(file.read_text())[2])


def test_the_books_mid_level_chapter(folder):
    files = stock.get_text_files(folder, folders=["train", "test"])
    tokenizer = stock.Tokenizer.from_folder(folder, n_workers=0)
    tokens = files.map(lambda file: tokenizer(file.read_text()))
    ours, theirs = Numericalize(), stock.Numericalize()
    ours.setup(tokens)
    theirs.setup(tokens)
    assert ours.vocab == theirs.vocab
    assert ours.decode(ours(tokens[0])[:10]) == theirs.decode(theirs(tokens[0])[:10])
    assert [ids.tolist() for ids in ours((tokens[0], tokens[1]))] == [
        theirs(t).tolist() for t in tokens[:2]
    ]
    assert_same_batches(
        LanguageModelLoader(tokens.map(ours), bs=4, seq_len=72),
        stock.LMDataLoader(tokens.map(theirs), bs=4),
    )

    def loaders(numericalize):
        transforms = [[tokenizer, numericalize], [stock.parent_label, stock.Categorize]]
        splits = stock.GrandparentSplitter(valid_name="test")(files)
        return stock.Datasets(files, transforms, splits=splits).dataloaders(
            dl_type=stock.SortedDL, before_batch=stock.pad_input, bs=4, num_workers=0
        )

    assert_same_batches(loaders(Numericalize).valid, loaders(stock.Numericalize).valid)
