import copy
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import set_seed
from processes import run_python
from stored_learners import other_learner
from transformer_cases import make_model, make_tokenizer

from nlpdl import (
    Checkpoint,
    Dialog,
    DialogDataLoaders,
    DialogLoader,
    Dialogs,
    JointGoalAccuracy,
    Turn,
    dialog_learner,
    read_dialogs,
)
from nlpdl.dialog.labels import decode_state
from nlpdl.dialog.scores import score_dialogs
from nlpdl.dialog.synthetic import synthetic_dialogs
from nlpdl.dialog.tracker.learner import BeliefLoss
from nlpdl.pretrained.dataloaders import TransformerDataLoaders
from nlpdl.pretrained.learner import transformer_learner

DIALOGS = synthetic_dialogs(300)
VALID = DIALOGS[260:]
FORMATS = Path(__file__).parent / "formats"


def fit(dls, n_epoch, **options):
    set_seed(0)
    learn = dialog_learner(dls, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_default(n_epoch, 1e-2)
    return learn


def joint_goal(dialogs, tracked):
    gold = [turn.state for dialog in dialogs for turn in dialog.turns]
    return sum(a == b for a, b in zip(gold, sum(tracked, []), strict=True)) / len(gold)


@pytest.fixture(scope="module")
def learn():
    "A tracker that has never heard or seen Korean food."
    train = [dialog for dialog in DIALOGS[:260] if "korean" not in str(dialog.turns)]
    dls = DialogDataLoaders.from_files(Dialogs(train, DIALOGS.ontology), VALID, bs=16, seed=0)
    return fit(dls, 10, n_networks=2, size=32)


def test_it_learns_and_its_metrics_score_what_track_gives(learn):
    tracked = learn.track(VALID)
    _, joint, *by_slot = learn.validate()
    assert joint == pytest.approx(joint_goal(VALID, tracked)) and joint > 0.7
    pairs = list(zip(sum(tracked, []), [t.state for d in VALID for t in d.turns], strict=True))
    right = [sum(a.get(slot) == b.get(slot) for a, b in pairs) for slot in VALID.ontology]
    assert by_slot == pytest.approx([count / len(pairs) for count in right])
    assert learn.metrics.attrgot("name")[:2] == ["joint_goal_accuracy", "food_accuracy"]


def test_it_tracks_an_unseen_value_and_leaves_out_none(learn):
    turns = [
        Turn(["Korean food!", "thai food"], [0.8, 0.1], "welcomemsg"),
        Turn(["i don't care"], [0.9], "request slot area"),
    ]
    states = [{"food": "korean"}, {"food": "korean", "area": "dontcare"}]
    assert learn.track([Dialog("a", turns), Dialog("empty", [])]) == [states, []]
    assert learn.predict(Dialog("a", turns))[0] == states
    assert learn.track([]) == []


def test_yes_accepts_a_value_that_was_heard_only_faintly(learn):
    opening = Turn(["uh food", "greek food"], [0.7, 0.05], "welcomemsg")
    dialog = Dialog("a", [opening, Turn(["yes"], [0.9], "expl-conf food greek")])
    assert learn.track([dialog])[0][-1] == {"food": "greek"}


def test_it_predicts_requests_and_the_method(learn):
    scores = score_dialogs(VALID, learn.track(VALID))
    assert scores["requested"] > 0.95 and scores["method"] == 1


def stepped(learn, dialog):
    conversation = learn.conversation()
    heard = [list(zip(turn.hypotheses, turn.scores, strict=True)) for turn in dialog.turns]
    return list(map(conversation.step, heard, [turn.system for turn in dialog.turns]))


def released(name="tracker_v1.pkl"):
    with warnings.catch_warnings(action="ignore"):
        return load_learner(FORMATS / name)


def test_a_conversation_gives_the_states_of_track(learn):
    for tracker in learn, released(), released("0e10d92/tracker.pkl"):
        for dialog, states in zip(VALID[:12], tracker.track(VALID[:12]), strict=True):
            live = stepped(tracker, dialog)
            assert live == states
            for ours, whole in zip(live, states, strict=True):
                assert (ours.requested, ours.method) == (whole.requested, whole.method)
                assert ours.confidence == pytest.approx(whole.confidence, abs=1e-5)


def test_confidence_is_the_probability_of_each_slots_value_or_of_none(learn):
    dialog = Dialog("a", [Turn(["thai food"], [0.9], "welcomemsg"), Turn(["bye"], [0.9], "")])
    for tracker in learn, released(), released("0e10d92/tracker.pkl"):
        ontology, [states] = tracker.dls.train.tracked, tracker.track([dialog])
        [beliefs] = tracker.model.eval()(*tracker.dls.train.inputs_of([dialog])).exp().tolist()
        for state, belief in zip(states, beliefs, strict=True):
            expected = {
                slot: of_slot[[*values, "dontcare", "none"].index(state.get(slot, "none"))]
                for (slot, values), of_slot in zip(ontology.items(), belief, strict=True)
            }
            assert state.confidence == pytest.approx(expected, abs=1e-5)


def test_confidence_falls_when_the_recognizer_is_in_doubt(learn):
    sure = learn.conversation().step([("thai food", 0.9), ("greek food", 0.02)], "welcomemsg")
    unsure = learn.conversation().step([("thai food", 0.45), ("greek food", 0.45)], "welcomemsg")
    assert sure.confidence["food"] > 0.9 > unsure.confidence["food"]
    assert "area" not in sure and sure.confidence["area"] > 0.9


def test_what_a_conversation_keeps_doesnt_grow(learn):
    conversation, sizes = learn.conversation(), []
    for _ in range(3):
        conversation.step("thai food", "request slot food")
        sizes.append(len(pickle.dumps(list(conversation._memory.values()))))
    assert max(sizes) < 1.01 * sizes[0]


def first_release_learner(**options):
    dialogs = synthetic_dialogs(24)
    dls = DialogDataLoaders.from_files(dialogs[:16], dialogs[16:], bs=8, seed=0)
    return dialog_learner(dls, n_networks=1, size=4, **options)


def test_a_checkpoint_of_the_first_release_resumes(tmp_path, capsys):
    learn = first_release_learner()
    path = shutil.copy(FORMATS / "tracker_checkpoint_v1.pth", tmp_path)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(3, 0.02, cbs=Checkpoint(path, every=4))
    assert "continuing in epoch" in capsys.readouterr().out
    total = sum(float(weights.detach().abs().sum()) for weights in learn.model.parameters())
    assert total == pytest.approx(108.4235, abs=1e-3)  # As that release's unbroken run


def test_saved_weights_of_the_first_release_load_with_their_optimizer(tmp_path):
    saved = torch.load(FORMATS / "tracker_checkpoint_v1.pth")["shared"]
    torch.save({"model": saved["model"], "opt": saved["optimizer"]}, tmp_path / "old.pth")
    with warnings.catch_warnings(action="error", category=UserWarning):
        learn = first_release_learner(path=tmp_path, model_dir=".").load("old")
    assert learn.opt.state_dict()["state"][0]["step"] == saved["steps"]
    assert not learn.dls.valid.stress and learn.track(VALID[:1])[0][0].requested is None


def test_saved_weights_of_the_second_release_give_its_beliefs_and_train_on(tmp_path):
    old, learn = released("0e10d92/tracker.pkl"), other_learner("tracker")
    torch.save(old.model.state_dict(), tmp_path / "old.pth")
    learn.load(tmp_path / "old", with_opt=False)
    assert learn.model.evidence.columns.equal(old.model.evidence.columns)
    inputs = learn.dls.train.inputs_of(VALID)
    assert learn.model.eval()(*inputs).equal(old.model.eval()(*inputs))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    for ours, before in zip(learn.model.networks, old.model.networks, strict=True):
        assert not ours.from_class.weight.equal(before.from_class.weight)


@pytest.mark.parametrize("name", ["tracker_v1.pkl", "0e10d92/tracker.pkl"])
def test_a_released_tracker_can_be_exported_again(name, tmp_path):
    released(name).export(tmp_path / "again.pkl")
    with warnings.catch_warnings(action="ignore"):
        again = load_learner(tmp_path / "again.pkl")
    assert again.track(VALID) == released(name).track(VALID)


def test_an_encoder_decoder_tracks_through_its_own_states():
    turns = [
        Turn(["Paris"], [1.0], "", {"to_city": "Paris"}),
        Turn(["yes"], [1.0], "cat", {"to_city": "Paris", "pet": "cat"}),
        Turn(["good"], [1.0], "", {"to_city": "Paris", "pet": "cat"}),
        Turn(["no"], [1.0], "", {"pet": "cat"}),
    ]
    dialogs = [Dialog("a", turns), Dialog("b", turns[:1])]
    dls = TransformerDataLoaders.for_dialogs(dialogs[:1] * 5, make_tokenizer("t5"), seed=0)
    assert [len(dl.dataset) for dl in dls.loaders] == [16, 4]
    table = dls.train_ds.items
    learn = transformer_learner(dls, make_model("t5", "Seq2SeqLM"))
    assert list(map(len, learn.track(dialogs[1:]))) == [1]
    answers = dict(zip(table.source, table.target, strict=True))
    learn.generate = lambda sources, **options: [answers[source] for source in sources]
    gold = [[turn.state for turn in dialog.turns] for dialog in dialogs]
    assert learn.track(dialogs) == gold and stepped(learn, dialogs[0]) == gold[0]


def test_none_is_left_out_even_if_the_ontology_lists_it():
    assert decode_state([1, 0], {"food": ["thai", "none"], "area": ["east"]}) == {"area": "east"}


def test_tracking_uses_no_later_turn_no_label_and_no_other_dialog(learn):
    tracked = learn.track(VALID)
    unlabelled = copy.deepcopy(VALID)
    for turn in (turn for dialog in unlabelled for turn in dialog.turns):
        turn.state = None
    for end in 1, 3:
        cut = [Dialog(dialog.id, dialog.turns[:end]) for dialog in unlabelled]
        assert learn.track(cut[::-1]) == [states[:end] for states in tracked[::-1]]


def test_get_preds_is_in_input_order(learn):
    beliefs, labels, decoded, losses = learn.get_preds(with_decoded=True, with_loss=True)
    assert beliefs.shape == (40, max(map(len, VALID)), 3, 10) and losses.shape == (40,)
    for index, dialog in enumerate(VALID):
        user, system, gold = learn.dls.valid.new([dialog]).one_batch()
        alone, end = learn.model.eval()(user, system)[0].detach(), len(dialog)
        assert torch.allclose(beliefs[index, :end], alone.exp(), atol=1e-5)
        assert torch.equal(labels[index, :end], gold[0]) and (labels[index, end:] == -100).all()
        assert torch.equal(decoded[index, :end], alone.argmax(-1))
        assert losses[index] == pytest.approx(float(learn.loss_func(alone, gold[0])), abs=1e-4)


def test_a_loader_of_ones_own_is_read_with_the_trackers_stress(learn):
    dialogs = [Dialog("a", [Turn(["thai not greek"], [1.0], "It is north.", {"food": "thai"})])]
    own = DialogLoader(dialogs, learn.dls.vocab, ngram=2, fold=True, ontology=VALID.ontology)
    expected = learn.get_preds(dl=learn.dls.test_dl(dialogs))[0]
    assert torch.equal(learn.get_preds(dl=own)[0], expected)


def test_an_exported_learner_tracks_alike_and_holds_no_dialogs(learn, tmp_path):
    learn.export(tmp_path / "tracker.pkl")
    assert b"synthetic-" not in (tmp_path / "tracker.pkl").read_bytes()
    with warnings.catch_warnings(action="ignore"):
        loaded = load_learner(tmp_path / "tracker.pkl")
    assert loaded.track(VALID) == learn.track(VALID)
    assert torch.equal(loaded.get_preds(dl=loaded.dls.test_dl(VALID))[0], learn.get_preds()[0])


def test_show_results_puts_predictions_beside_states(learn, capsys):
    learn.show_results(max_n=1, shuffle=False)
    dialog = VALID[learn.dls.valid.get_idxs()[0]]
    predicted = ", ".join(f"{slot}={value}" for slot, value in learn.track([dialog])[0][-1].items())
    shown = capsys.readouterr().out
    assert dialog.id in shown and shown.rstrip().endswith(predicted)


def test_summary_lists_the_layers(learn):
    assert "EmbeddingBag" in learn.summary()


SUMMARY_SCRIPT = """
import nlpdl
from nlpdl.dialog.synthetic import synthetic_dialogs

dls = nlpdl.DialogDataLoaders.from_files(synthetic_dialogs(4), [])
print(nlpdl.dialog_learner(dls, n_networks=1, size=8).summary())
"""


def test_summary_needs_no_import_from_fastai():
    assert "Total params" in run_python(SUMMARY_SCRIPT)


class Constant(torch.nn.Module):
    "Predicts one class for one slot."

    def __init__(self, label):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.eye(3)[label])

    def forward(self, user, system):
        return self.scores.expand(*user.shape[:2], 1, 3).clone()


@pytest.mark.filterwarnings("ignore:.*outside the ontology")
@pytest.mark.parametrize(
    ("gold", "right"),
    [
        ({"hotel-area": "north"}, [1, 0, 0]),
        ({"hotel-area": "dontcare"}, [0, 1, 0]),
        ({}, [0, 0, 1]),
        ({"hotel-area": "mars"}, [0, 0, 0]),
        ({"taxi-time": "noon"}, [0, 0, 0]),
    ],
)
def test_only_the_gold_class_is_scored_as_right(gold, right):
    dialogs = [Dialog("a", [Turn(["hi"], [1], "", gold)] * length) for length in (1, 3)]
    dl = DialogLoader(Dialogs(dialogs, {"hotel-area": ["north"]}), buckets=[4])
    assert dl.slots == ["hotel-area"]
    dls, loss = DataLoaders(dl, dl), BeliefLoss()
    learners = (Learner(dls, Constant(i), loss, metrics=JointGoalAccuracy()) for i in range(3))
    assert [learn.validate()[1] for learn in learners] == right


def test_get_preds_with_a_model_and_loss_of_ones_own():
    dl = DialogLoader([Dialog("", [Turn([], [], "", {"a": "b"})] * n) for n in (2, 9, 5)], bs=1)
    _, labels = Learner(DataLoaders(dl, dl), Constant(0), CrossEntropyLossFlat()).get_preds()
    assert (labels == 0).sum((1, 2)).tolist() == [2, 9, 5]


@pytest.mark.filterwarnings("ignore:.*outside the ontology")
def test_odd_turns_leave_the_weights_finite():
    turns = [
        Turn([], [], "", {}),
        Turn(["thai", "greek"], [1e-30, 0.0], "", {"food": "martian"}),
        Turn(["thai", "greek"], [-2.0, 1e6], "", {"food": "thai"}),
        Turn(["thai"], [-2.0], "", {"food": "thai"}),
    ]
    odd = [Dialog("a", turns), Dialog("b", []), Dialog("c", [Turn(["thai"], [1])])]
    dialogs = Dialogs(odd, {"food": ["thai", "greek", "?"], "<b>": []})
    learn = fit(DialogDataLoaders.from_files(dialogs, dialogs, bs=1), 2, n_networks=1)
    assert all(weights.isfinite().all() for weights in learn.model.parameters())
    assert learn.metrics[-1].name == "_b__accuracy"


def test_loaders_with_different_vocabs_are_refused():
    with pytest.raises(ValueError, match="differ in their vocab"):
        dialog_learner(DataLoaders(DialogLoader(DIALOGS), DialogLoader(VALID)))


@pytest.mark.filterwarnings("ignore:.*outside the ontology")
@pytest.mark.parametrize(
    ("ontology", "message"),
    [
        ({"food": ["thai"]}, r"slots \['area'\], which the ontology lacks.*slots="),
        ({"food": ["thai"], "area": ["North"]}, "values of the slot 'area', such as 'north'"),
    ],
)
def test_an_ontology_that_would_cost_a_slots_labels_is_refused(ontology, message):
    dialogs = [Dialog("a", [Turn(["thai up north"], [1], "", {"food": "thai", "area": "north"})])]
    with pytest.raises(ValueError, match=message):
        dialog_learner(DialogDataLoaders.from_files(dialogs, [], ontology=ontology))
    dls = DialogDataLoaders.from_files(dialogs, [], ontology=ontology, slots=["food"])
    assert dialog_learner(dls, n_networks=1).dls.one_batch()[2].tolist() == [[[0]]]


def test_it_learns_woz(data):
    valid = read_dialogs(data / "woz2/woz_validate_en.json")
    with pytest.warns(UserWarning, match="outside the ontology"):
        dls = DialogDataLoaders.from_files(data / "woz2/woz_train_en.json", valid, seed=0)
    learn = fit(dls, 20, n_networks=1)
    assert joint_goal(valid, learn.track(valid)) > 0.75
    for user, system, state in [
        ("Thai, not Chinese", "", {"food": "thai"}),
        ("Not Thai, Chinese", "", {"food": "chinese"}),
        ("yes", "Did you want Korean food?", {"food": "korean"}),
        ("no", "Did you want Korean food?", {}),
    ]:
        assert learn.conversation().step(user, system) == state
