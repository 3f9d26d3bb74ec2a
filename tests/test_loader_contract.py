"""A loader from outside the package gets epochs, resuming, ranks and a Learner for nothing."""

import json
import multiprocessing

import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.interpret import Interpretation
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from training_cases import VOCAB, as_lists, make_corpus

from nlpdl import Checkpoint, Throughput, TokenAccuracy, TokenBudgetLoader, TokenCorpus, Tokenize
from nlpdl.loaders.base import Loader, as_tensor
from nlpdl.loaders.fields import Field
from nlpdl.plans.batches import Batches


class ClozeLoader(Loader):
    "Hides a random share of the tokens, and asks for them."

    settings = ("bs", "share")
    fields = (Field("text", pad=1), Field("hidden", pad=-100))

    def __init__(self, corpus, share=0.5, **keywords):
        self.share = share
        super().__init__(corpus, **keywords)

    def plan(self, rng, order):
        if order is None:
            order = rng.permutation(self.n_items) if self.shuffle else np.arange(self.n_items)
        return Batches.of_size(order, self.bs, drop_last=self.drop_last)

    def row_lengths(self, plan, index, position):
        return self.dataset.lengths[plan[index]]

    def gather(self, plan, index, rng):
        ids, lengths = (
            self.dataset.gather(plan[index]).astype(int),
            self.row_lengths(plan, index, 0),
        )
        hidden = rng.random(len(ids)) < self.share
        text = self.fields[0].lay_out(np.where(hidden, 0, ids), lengths)
        targets = self.fields[1].lay_out(np.where(hidden, ids, -100), lengths)
        return {"ids": as_tensor(text)}, as_tensor(targets)

    def fingerprint(self):
        return self.dataset.fingerprint()


class Guesser(torch.nn.Embedding):
    def forward(self, inputs):
        return super().forward(inputs["ids"])


def cloze(**keywords):
    return ClozeLoader(make_corpus(), **{"bs": 4} | keywords)


def listed(batches):
    return [as_lists([inputs["ids"], targets]) for inputs, targets in batches]


def learner(*callbacks):
    torch.manual_seed(0)
    dls = DataLoaders(cloze(shuffle=True, seed=0), cloze())
    model, metric = Guesser(len(VOCAB), len(VOCAB)), TokenAccuracy()
    learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=metric, cbs=list(callbacks))
    return learn.remove_cb(learn.progress)


def test_random_numbers_are_new_in_each_epoch_and_fixed_in_validation():
    training, validation = cloze(training=True), cloze()
    assert listed(training) != listed(training)
    assert listed(validation) == listed(validation) == listed(cloze(seed=5))


def test_it_resumes_with_the_same_random_numbers_also_in_workers():
    loader, resumed = cloze(shuffle=True), cloze(shuffle=True, num_workers=2)
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert listed(resumed) == listed(batches)
    with pytest.raises(ValueError, match="share was 0.5 and is now 0.2"):
        cloze(shuffle=True, share=0.2).load_state_dict(loader.state_dict())


def test_ranks_share_out_the_batches_of_one_process():
    whole = listed(cloze(shuffle=True, seed=0))
    for rank in range(2):
        assert listed(cloze(shuffle=True, seed=0, rank=rank, world_size=2)) == whole[rank::2]


def test_a_learner_trains_resumes_and_predicts_with_it(tmp_path):
    def stop(batch):
        if broken.train_iter == 13:
            raise KeyboardInterrupt
        return batch

    unbroken, broken = learner(Throughput()), learner(Checkpoint(tmp_path, every=4))
    broken.dls.train.after_batch = stop
    unbroken.fit(2)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(2)
    (resumed := learner(Checkpoint(tmp_path, every=4))).fit(2)
    assert torch.equal(resumed.model.weight, unbroken.model.weight)

    inputs, _, targets = resumed.get_preds(with_input=True)
    restored = torch.where(targets == -100, inputs["ids"], targets)
    assert [row[row != 1].tolist() for row in restored] == [ids.tolist() for ids in make_corpus()]


class WithMask(TokenBudgetLoader):
    def gather(self, plan, index, rng):
        ids, labels = super().gather(plan, index, rng)
        mask = self.fields[0].mask(self.row_lengths(plan, index, 0), ids.shape)
        return {"ids": ids, "mask": as_tensor(mask)}, labels


class MaskedSum(torch.nn.Embedding):
    def forward(self, inputs):
        return (super().forward(inputs["ids"]) * inputs["mask"][..., None]).sum(1)


@pytest.mark.parametrize("options", [{"bs": 5}, {"shapes": [(5, 16)], "padding": "left"}])
def test_a_budget_loader_with_dicts_for_inputs(options, capsys):
    corpus, model = make_corpus(), MaskedSum(len(VOCAB), 2)
    loader = WithMask(corpus, np.arange(37) % 2, **options)
    learn = Learner(DataLoaders(loader, loader), model)
    alone = torch.stack([model.weight[ids].sum(0).softmax(0) for ids in corpus])
    assert torch.allclose(learn.get_preds()[0], alone, atol=1e-5)
    inputs, predictions, *_ = Interpretation.from_learner(learn)[[30, 2, 7]]
    assert torch.allclose(predictions, alone[[30, 2, 7]], atol=1e-5)
    assert inputs["mask"].sum(1).tolist() == corpus.lengths[[30, 2, 7]].tolist()
    learn.show_results(max_n=1, shuffle=False)
    assert corpus.decode(loader.get_idxs()[0]) in capsys.readouterr().out

    (interpretation := Interpretation.from_learner(learn)).plot_top_losses(2)
    worst = capsys.readouterr().out.splitlines()[-2]
    assert corpus.decode(int(interpretation.losses.argmax())) in worst
    assert worst.endswith(f"{interpretation.losses.max():.3f}")

    unchanged = loader.new(after_item=lambda item: item)
    for (ours, y), (theirs, their_y) in zip(unchanged, loader, strict=True):
        assert as_lists([*ours.values(), y]) == as_lists([*theirs.values(), their_y])


def test_spawned_workers_get_a_users_lambdas():
    tok = Tokenize("space", rules=[lambda text: text.upper()])
    corpus = TokenCorpus.from_texts(["a b"], tok, vocab=["<unk>", "<pad>", "A", "B"])
    loader = TokenBudgetLoader(corpus, bs=1, after_item=lambda ids: ids + 1, num_workers=1)
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert [x.tolist() for (x,) in loader] == [[[3, 4]]]
    finally:
        multiprocessing.set_start_method(method, force=True)
