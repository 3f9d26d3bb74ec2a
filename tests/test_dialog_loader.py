import copy
import itertools
import json
import pickle
from collections import defaultdict

import numpy as np
import pytest
import torch
from dialog_files import ONTOLOGY, convlab, statenet, write, write_dstc
from hypothesis import given
from hypothesis import strategies as st

from nlpdl import (
    Dialog,
    DialogDataLoaders,
    DialogLoader,
    Dialogs,
    DSTTurnIter,
    Turn,
    Vocab,
    nbest_text2bow,
    read_dialogs,
    text2bow,
)
from nlpdl.dialog.synthetic import synthetic_dialogs
from nlpdl.plans.buckets import best_buckets, bucket_batches, bucket_widths

DIALOGS = synthetic_dialogs(45)


def test_ngrams_are_in_spoken_order_and_count_once_in_a_hypothesis():
    tokens = ["<unk>", "a", "b", "a b", "b a", "a b c", "c b a", "a c"]
    for vocab in Vocab(tokens), tokens, defaultdict(int, zip(tokens, range(8), strict=True)):
        heard = nbest_text2bow(["a b  a b c", "b zzz", ""], [0.5, 0.25, 9], vocab, ngram=3)
        assert heard.tolist() == [0, 0.5, 0.75, 0.5, 0.5, 0.5, 0, 0]
        assert text2bow("a b a zzz", vocab).tolist() == [0, 1, 1, 0, 0, 0, 0, 0]
        assert not nbest_text2bow([], [], vocab).any() and len(vocab) == 8
    with pytest.raises(ValueError, match="2 hypotheses, but 1 scores"):
        nbest_text2bow(["a", "b"], [1], tokens)


def test_the_default_vocab_has_frequent_ngrams_and_the_whole_ontology():
    turns = [Turn(["good day"], [1], "hello", {})] * 6 + [Turn(["rare word"], [1], "", {})]
    dialogs = Dialogs([Dialog("a", turns)], {"food": ["sri lankan"]})
    ontology = {"food", "sri", "lankan", "dontcare"}
    assert set(DialogLoader(dialogs).vocab) == {"good", "day", "hello"} | ontology
    assert {"good day", "sri lankan"} < set(DialogLoader(dialogs, ngram=2).vocab)


def test_stress_keeps_denials_second_choices_and_questions_in_the_weights():
    heard = ["Not in the north: Thai, or else Greek", "thai"]
    turn = Turn(heard, [0.5, 0.25], "Thai is full. Greek?", {"food": "thai"})
    dialogs = Dialogs([Dialog("a", [turn])], DIALOGS.ontology)
    dl = DialogLoader(dialogs, ["north", "thai", "greek"], fold=True, stress=True)
    assert [bags.tolist() for bags in dl.one_batch()[:2]] == [
        [[[-0.5, 0.75, 0.25]]],
        [[[0, 0.5, 1]]],
    ]
    plain = dl.new(stress=False)
    dl.load_state_dict(plain.state_dict())
    assert dl.one_batch()[0].tolist() == plain.one_batch()[0].tolist() == [[[0.5, 0.75, 0.5]]]


def test_folding_serves_typed_text():
    dialogs = [Dialog("a", [Turn(["Thai, please!"], [1], "Which FOOD?", {})])]
    user, system, _ = DialogLoader(dialogs, ["thai", "food"], fold=True).one_batch()
    assert (user.tolist(), system.tolist()) == ([[[1, 0]]], [[[0, 1]]])


@pytest.mark.parametrize("text", ["i'd like café", "I’d\xa0like\tcafe\u0301…", "Ｉ'd like café"])
def test_folding_gives_one_bag_however_a_text_was_typed(text):
    dl = DialogLoader([Dialog("a", [Turn([text], [1])])], ["i'd like", "café"], ngram=2, fold=True)
    assert dl.one_batch()[0].tolist() == [[[1, 1]]]


@given(st.lists(st.integers(1, 8), min_size=1, max_size=40), st.integers(1, 6))
def test_best_buckets_are_the_cheapest_and_serve_every_item_once(lengths, bs):
    lengths = np.array(lengths)

    def cost(buckets):
        plan = bucket_batches(bucket_widths(lengths, buckets), bs, np.random.default_rng(0))
        assert sorted(plan.order) == list(range(len(lengths))) and plan.rows.max() <= bs
        for batch, width in zip(plan, plan.widths, strict=True):
            assert all(width == min(b for b in buckets if b >= n) for n in lengths[batch])
        return plan.rows @ plan.widths + bs * len(plan)

    *others, last = sorted(set(lengths))
    choices = (c for n in range(len(others) + 1) for c in itertools.combinations(others, n))
    assert cost(best_buckets(lengths, bs)) == min(cost([*choice, last]) for choice in choices)


@pytest.mark.parametrize(
    "options", [{}, {"ngram": 2, "buckets": (30, 5), "slots": ["area", "food"]}]
)
def test_batches_hold_each_dialog_once(options):
    dl = DialogLoader(DIALOGS, bs=4, shuffle=True, seed=1, **options)
    order, n_batches, batches = dl.get_idxs(), len(dl), list(dl)
    assert sorted(order) == list(range(45)) and len(batches) == n_batches
    assert [part.dtype for part in batches[0]] == [torch.float32, torch.float32, torch.int64]
    rows = (row for batch in batches for row in zip(*batch, strict=True))
    for dialog, (user, system, labels) in zip(DIALOGS[order], rows, strict=True):
        for number, turn in enumerate(dialog.turns):
            heard = nbest_text2bow(turn.hypotheses, turn.scores, dl.vocab, dl.ngram)
            assert np.allclose(user[number], heard)
            assert system[number].tolist() == text2bow(turn.system, dl.vocab).tolist()
            for slot, label in zip(options.get("slots", dl.ontology), labels[number], strict=True):
                classes = [*dl.ontology[slot], "dontcare", "none"]
                assert classes[label] == turn.state.get(slot, "none")
        end = len(dialog)
        assert not user[end:].any() and not system[end:].any() and (labels[end:] == -100).all()
        if "buckets" in options:
            assert len(labels) == (5 if end <= 5 else 30)


def test_epochs_mix_within_and_across_buckets():
    dl = DialogLoader(DIALOGS, bs=4, shuffle=True, seed=0)
    neighbours, widths = [], []
    for _ in range(2):
        order, shapes = iter(dl.get_idxs()), [labels.shape for *_, labels in dl]
        neighbours.append({frozenset(itertools.islice(order, shape[0])) for shape in shapes})
        widths.append([shape[1] for shape in shapes])
    assert neighbours[0] != neighbours[1]
    assert widths[0] != widths[1] and sorted(widths[0]) == sorted(widths[1])


def test_bad_settings_are_refused_at_once():
    longest = max(DIALOGS, key=len)
    with pytest.raises(ValueError, match=f"dialog {longest.id} has {len(longest)} turns"):
        DialogLoader(DIALOGS, buckets=[3])
    with pytest.raises(ValueError, match="some of .'food', 'area', 'pricerange'."):
        DialogLoader(DIALOGS, slots=["fod"])
    with pytest.raises(ValueError, match="bs must be at least 1"):
        DialogLoader(DIALOGS, bs=0)
    with pytest.raises(TypeError, match="read_dialogs"):
        DialogLoader("train.json")
    with pytest.raises(TypeError, match=r"pass \[\] for none"):
        DialogDataLoaders.from_files(DIALOGS, None)
    assert len(DialogDataLoaders.from_files(DIALOGS, []).valid) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Turn([None], [1.0]), "must be a str, not None"),
        (lambda: Turn(["yes"], [1.0], None), "system must be a str"),
        (lambda: Turn(["yes"], [float("nan")]), "the score of 'yes' is nan"),
        (lambda: text2bow(["yes"], {"yes": 0}), "must be a str"),
        (lambda: nbest_text2bow("yes", [1.0], {"yes": 0}), "not one str"),
        (lambda: nbest_text2bow(["yes"], [], {"yes": 0}), "1 hypotheses, but 0 scores"),
        (lambda: nbest_text2bow(["yes"], [1.0], {"yes": 0}, 0), "ngram must be at least 1"),
    ],
)
def test_what_is_no_scored_text_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_new_keeps_the_vocab_and_ontology_and_lets_go_of_the_dialogs():
    dl = DialogLoader(DIALOGS, ngram=2, slots=["food"])
    other = Dialogs([Dialog("a", [Turn(["thai"], [1], "", {"food": "thai"})]), Dialog("b", [])])
    assert dl.new(other).vocab is dl.vocab
    assert dl.new(other).one_batch()[2].tolist() == [[[7]], [[-100]]]
    assert dl.new(slots=["area", "food"]).one_batch()[2].shape[-1] == 2
    assert b"synthetic-" not in pickle.dumps(dl.new(DIALOGS.new_empty()))


def test_new_labels_slots_in_the_order_of_training():
    reordered = Dialogs(DIALOGS, dict(reversed(DIALOGS.ontology.items())))
    dl = DialogLoader(DIALOGS)
    assert torch.equal(dl.new(reordered).one_batch()[2], dl.one_batch()[2])


def test_a_state_of_other_dialogs_or_features_is_refused():
    state = DialogLoader(DIALOGS).state_dict()
    with pytest.raises(ValueError, match="data was"):
        DialogLoader(DIALOGS[::-1]).load_state_dict(state)
    with pytest.raises(ValueError, match="ngram was 1 and is now 2"):
        DialogLoader(DIALOGS, ngram=2).load_state_dict(state)


def test_show_batch_shows_turns_and_states_as_text(capsys):
    turns = [Turn(["<script> thai"], [0.5], "request slot food", {"food": "thai"})]
    dl = DialogLoader([Dialog("a", turns), Dialog("b", turns * 2)], ["thai", "<script>"], bs=1)
    dl.show_batch()
    assert "request slot food  <script> thai (0.50)  food=thai" in capsys.readouterr().out
    assert "<script>" not in dl.show_batch(show=False)._repr_html_()
    from_bags = dl.show_batch(list(dl)[1], show=False)
    assert [row[3:] for row in from_bags.rows] == [["thai <script> (0.50)", "food=thai"]] * 2


def test_from_files(tmp_path):
    flist, turns = write_dstc(tmp_path), write(tmp_path / "turns.json", statenet([3, 1]))
    dls = DialogDataLoaders.from_files(flist, flist, seed=3)
    assert dls.valid.vocab is dls.train.vocab and dls.slots == list(ONTOLOGY["informable"])
    assert (dls.train.shuffle, dls.valid.shuffle, dls.train.seed) == (True, False, 3)
    dls = DialogDataLoaders.from_files(turns, turns, ontology=ONTOLOGY, bs=1)
    assert [labels[0, 0].tolist() for *_, labels in dls.valid] == [[1, 2, 2, 2], [0, 2, 2, 2]]


@pytest.mark.filterwarnings("ignore:.*outside the ontology")
def test_from_files_keeps_the_splits_of_one_file_apart(tmp_path):
    path = write(tmp_path / "dialogues.json", convlab())
    dls = DialogDataLoaders.from_files(path, path)
    assert [[dialog.id for dialog in dl.dataset] for dl in dls.loaders] == [["a"], ["b"]]
    assert dls.ontology["hotel-name"] == ["café rouge"] and "ritz" not in dls.vocab


def test_training_dialogs_without_labels_are_refused():
    dialogs = Dialogs([Dialog("a", [Turn(["thai"], [1])])], DIALOGS.ontology)
    with pytest.raises(ValueError, match="training dialogs have no labels"):
        DialogDataLoaders.from_files(dialogs, DIALOGS)


def test_dstc2_training_split(data):
    dialogs = read_dialogs(data / "dstc2_traindev/scripts/config/dstc2_train.flist")
    dl = DialogLoader(dialogs, bs=32, shuffle=True)
    assert sorted(dl.get_idxs()) == list(range(1612))
    real = torch.cat([labels[..., 0].flatten() != -100 for *_, labels in dl])
    assert real.sum() == 11677 and len(dl) <= 60
    assert dl.padding_share == pytest.approx(1 - 11677 / len(real)) and dl.padding_share < 0.06


LENGTHS = [1, 2, 2, 3, 3, 3, 5, 2, 1]
VOCAB = {"thai": 0, "food": 1, "</s>": 2, "request": 3}


@pytest.fixture
def turn_file(tmp_path):
    return write(tmp_path / "turns.json", statenet(LENGTHS))


def served(batches):
    return [int(i) for batch in batches for i in batch.label[0][:, 0, 0] if i >= 0]


def test_turn_iter_has_the_reference_interface(turn_file):
    components = [("user", (4, 6, 4)), ("acts", (4, 6, 4))]
    arguments = [VOCAB, [6, 2, 9], 4, [("h", (4, 7))], components]
    before = copy.deepcopy(arguments)
    turns = DSTTurnIter(turn_file, 0, *arguments, seed=0)
    assert (turns.default_bucket_key, turns.padding_id) == (9, 2)
    assert turns.provide_data == [*components, ("h", (4, 7))]
    batches = list(turns)
    assert arguments == before and len(batches) == len(turns)
    assert sorted(served(batches)) == list(range(9))
    assert sorted((batch.bucket_key, batch.pad) for batch in batches) == [(2, 0), (2, 3), (6, 0)]
    for batch in batches:
        (user, system, state), [label], width = batch.data, batch.label, batch.bucket_key
        shapes = [("user", (4, width, 4)), ("acts", (4, width, 4)), ("h", (4, 7))]
        assert batch.provide_data == shapes and not state.any()
        assert batch.provide_label == [("softmax_label", (4, width, 1))]
        assert {part.dtype for part in (user, system, state, label)} == {torch.float32}
        lengths = [LENGTHS[index] for index in served([batch])] + [0] * batch.pad
        real = (torch.arange(width) < torch.tensor(lengths)[:, None])[..., None]
        assert torch.equal(label != -100, real)
        assert torch.equal(user, real * torch.tensor([0.5, 0.75, 0, 0]))
        assert torch.equal(system, real * torch.tensor([0.0, 1, 0, 1]))
    addresses = [part.data_ptr() for batch in batches for part in batch.data + batch.label]
    assert len(set(addresses)) == len(addresses)


def test_turn_iter_picks_labels(turn_file):
    def labels(pick, width):
        turns = DSTTurnIter(turn_file, pick, Vocab(["thai"]), [5], 9, label_out=width)
        assert turns.padding_id is None
        return sorted(next(iter(turns)).label[0][:, 0].tolist())[8]

    assert labels([4, 0], 2) == [1, 8]
    assert labels(5, 8) == labels([5], 8) == [0, 0, 0, 1, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="dialog call-0: turn 0: .*2 numbers, but label_out is 1"):
        labels([0, 1], 1)
    with pytest.raises(ValueError, match="dialog call-6 has 5 turns"):
        DSTTurnIter(turn_file, 0, VOCAB, [4], 2)


def test_turn_iter_shuffles_resets_resumes_and_splits(turn_file):
    def make(**options):
        return DSTTurnIter(turn_file, 0, VOCAB, [2, 5], 2, **{"seed": 0} | options)

    turns = make()
    first, _, second = served(turns), turns.reset(), served(turns)
    assert first != second
    dl = DialogLoader(
        [Dialog("", [Turn([], [])] * n) for n in LENGTHS],
        bs=2,
        buckets=[2, 5],
        shuffle=True,
        seed=0,
    )
    assert dl.get_idxs() == first

    turns = make()
    start = served(itertools.islice(turns, 2))
    resumed = make(seed=5)
    resumed.load_state_dict(json.loads(json.dumps(turns.state_dict())))
    resumed.reset()
    assert start + served(resumed) == first and served(resumed) == second
    turns.reset()
    assert served(turns) == second

    ranks = [list(make(rank=rank, world_size=2)) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1]) and set(served(ranks[0] + ranks[1])) == set(range(9))


def test_a_table_cuts_texts_to_trunc_at_words():
    turn = Turn(["cheap thai food"], [0.5], "request slot food", {"food": "thai"})
    dl = DialogLoader([Dialog("a", [turn])], ["thai"])
    [row] = dl.table(dl.one_batch(), None, 1, trunc_at=2).rows
    assert row[2:] == ["request slot", "cheap thai (0.50)", "food=thai"]
