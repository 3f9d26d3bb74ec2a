"""Backward and bidirectional language models, from texts to a classifier."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import (
    AWD_LSTM,
    awd_lstm_lm_config,
    language_model_learner,
    load_learner,
    set_seed,
    text_classifier_learner,
)
from IPython.display import HTML

from nlpdl import (
    LanguageModelType,
    TextDataLoaders,
    TokenAccuracy,
    TokenPerplexity,
    bilm_learner,
    generate,
)

SIZES = {"emb_sz": 16, "n_hid": 32, "n_layers": 2}
CONFIG = awd_lstm_lm_config | SIZES
SENTENCE = "The quick fox met ALICE by the river"
FRAME = pd.DataFrame({"text": [SENTENCE] * 200, "label": ["a", "b"] * 100})


def lm_loaders(path=".", **options):
    set_seed(0)
    return TextDataLoaders.from_df(FRAME, path, text_col="text", is_lm=True, bs=8, **options)


def fit(learn, n_epochs=8):
    with learn.no_bar(), learn.no_logging():
        learn.fit(n_epochs, 0.02)
    return learn


@pytest.mark.parametrize(
    "direction",
    [{"lm_type": LanguageModelType.BwdLM}, {"backwards": True}, {}],
    ids=["BwdLM", "backwards", "FwdLM"],
)
def test_a_model_learns_and_generates_in_reading_order(direction):
    dls = lm_loaders(bptt=12, **direction)
    options = {"drop_mult": 0.1, "pretrained": False, "metrics": TokenPerplexity()}
    learn = fit(language_model_learner(dls, AWD_LSTM, CONFIG, **options))
    assert learn.final_record[-1] < 1.5
    prompt = "by the river" if direction else "The quick"
    assert generate(learn, prompt, 7, min_p=0.5) == SENTENCE
    assert generate(learn, "Wow!!! GOOD no no no more", 0) == "Wow !!! GOOD no no no more"
    with pytest.raises(ValueError, match="only a bilm_learner does both"):
        generate(learn, prompt, backwards=not direction)


@pytest.fixture(scope="module")
def bilm(tmp_path_factory):
    dls = lm_loaders(tmp_path_factory.mktemp("bilm"), bptt=12, lm_type=LanguageModelType.BiLM)
    return fit(bilm_learner(dls, AWD_LSTM, CONFIG, drop_mult=0.1, metrics=TokenAccuracy()))


def test_each_directions_perplexity_is_reported(bilm):
    with bilm.no_bar():
        loader = bilm.dls.valid.new(seq_len=1000)
        _, *perplexities, accuracy = bilm.validate(dl=loader)
    assert bilm.recorder.metric_names[3:6] == ["fwd_perplexity", "bwd_perplexity", "token_accuracy"]
    assert max(perplexities) < 1.5 and accuracy > 0.9

    ((x, y),) = loader
    for side, model in enumerate(bilm.model.eval().directions):
        model.reset()
        loss = F.cross_entropy(model(x[..., side])[0].flatten(0, 1), y[..., side].flatten())
        assert perplexities[side] == pytest.approx(loss.exp().item(), rel=1e-5)


def test_only_the_embedding_is_shared_and_it_is_stepped_once(bilm):
    forward, backward = (set(model.parameters()) for model in bilm.model.directions)
    assert forward & backward == {bilm.model.directions[0][0].encoder.weight}
    stepped = [parameter for group in bilm.opt.param_lists for parameter in group]
    assert len(stepped) == len(forward | backward) and set(stepped) == forward | backward


@pytest.mark.parametrize("backwards", [False, True])
def test_a_stock_classifier_loads_either_encoder(bilm, backwards):
    bilm.save_encoder("encoder", backwards=backwards)
    options = {"text_vocab": bilm.dls.vocab, "backwards": backwards, "bs": 16}
    dls = TextDataLoaders.from_df(FRAME, bilm.path, text_col="text", label_col="label", **options)
    learn = text_classifier_learner(dls, AWD_LSTM, config=SIZES, pretrained=False)
    learn.load_encoder("encoder")

    x, _ = dls.one_batch()
    encoders = learn.model[0].module, bilm.model.directions[backwards][0]
    for encoder in encoders:
        encoder.eval().reset()
    assert torch.equal(*(encoder(x) for encoder in encoders))
    assert np.isfinite(fit(learn, 1).final_record).all()


def test_the_rest_of_a_learners_life(bilm, capsys, monkeypatch):
    monkeypatch.setattr(HTML, "__repr__", lambda table: table.data)  # Print fastai's tables too.
    with bilm.no_bar():
        preds, targets = bilm.get_preds()
        bilm.show_results(max_n=2)
    assert "fox met" in capsys.readouterr().out
    assert preds.shape[:3] == targets.shape and (preds.argmax(-1) == targets).float().mean() > 0.9

    bilm.save("whole")
    bilm.save_encoder("backward", backwards=True)
    other = bilm_learner(bilm.dls, AWD_LSTM, CONFIG)
    other.load_encoder("backward", backwards=True)
    weights = [learn.model.directions[1][0].rnns[0].weight_hh_l0_raw for learn in (other, bilm)]
    assert torch.equal(*weights)
    assert other.load("whole").predict("The quick", 7, min_p=0.5) == SENTENCE

    bilm.export()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(bilm.path / "export.pkl")
    assert loaded.predict("by the river", 7, backwards=True, min_p=0.5) == SENTENCE


def test_flat_targets_give_the_same_figures(bilm):
    with bilm.no_bar():
        figures = [bilm.validate(dl=bilm.dls.valid.new(flatten_y=flat)) for flat in (False, True)]
    assert list(figures[0]) == pytest.approx(list(figures[1]))


def test_other_loaders_are_refused():
    with pytest.raises(ValueError, match="lm_type=LanguageModelType.BiLM"):
        bilm_learner(lm_loaders())
