"""`embed` and `for_embeddings`, against sentence-transformers and plain loops."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import load_learner
from scipy.stats import spearmanr
from transformer_cases import (
    WORDS,
    check_ranks,
    check_resume,
    make_learner,
    make_model,
    make_table,
    make_tokenizer,
    quiet_learner,
)

from nlpdl import TransformerDataLoaders, load_pretrained
from nlpdl.pretrained.embedding import vectors as vectors_module
from nlpdl.pretrained.embedding.pooling import Pooling, write_pooling
from nlpdl.pretrained.model import Step

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:.*CUDA is not available")
TABLE = make_table(18)
TEXTS = TABLE.text.tolist()
KINDS = {
    "pairs": {"pair_col": "other"},
    "classes": {"label_col": "label"},
    "scores": {"pair_col": "other", "label_col": "stars"},
}
STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def loaders(data=TABLE, tok=None, **keywords):
    own = {"valid": data, "bs": 6, "seed": 0, "device": "cpu"} | keywords
    return TransformerDataLoaders.for_embeddings(data, tok or make_tokenizer("bert"), **own)


def embedder(data=TABLE, model=None, lora=None, **keywords):
    model = model or make_model("bert", "", **STILL)
    return quiet_learner(loaders(data, **keywords), model, lora=lora, precision="float32")


def peer(folder):
    library = pytest.importorskip("sentence_transformers")
    return library.SentenceTransformer(str(folder), device="cpu")


def saved_encoder(folder, pooling, family="bert"):
    make_model(family, "").save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    write_pooling(pooling, 16, folder)
    return folder


def mean_state(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).last_hidden_state[0].mean(0).numpy()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("task", ["classes", "pairs", "tags", "masked", "causal", "seq2seq"])
def test_any_learner_embeds_by_the_mean_of_real_tokens(task):
    learn = make_learner(task)
    model, tok = learn.model.transformer, learn.task.tokenizer.own
    encoder = model.get_encoder() if task == "seq2seq" else model.base_model
    expected = [mean_state(encoder, tok(text)["input_ids"]) for text in TEXTS]
    found = learn.embed(TEXTS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(learn.embed(TABLE.text), found)
    assert learn.embed([]).shape == (0, 16) and learn.embed("a cat").shape == (1, 16)


def test_a_long_text_is_embedded_whole(monkeypatch):
    monkeypatch.setattr(vectors_module, "_TEXTS_AT_ONCE", 2)
    learn, tok = embedder(max_len=6), make_tokenizer("bert")
    pieces = ["the a cat", "dog sat ran on"]
    states = [mean_state(learn.model.transformer, tok(text)["input_ids"]) for text in pieces]
    expected = np.average(states, axis=0, weights=[5, 6])
    found = learn.embed(["a", "cat", " ".join(pieces)])
    np.testing.assert_allclose(found[2], expected, atol=1e-5)
    np.testing.assert_allclose(learn.predict(" ".join(pieces)), expected, atol=1e-5)
    cutting = embedder(max_len=6, too_long="truncate")
    first = learn.embed("the a cat dog")
    np.testing.assert_allclose(cutting.embed(" ".join(pieces)), first, atol=1e-5)
    np.testing.assert_allclose([cutting.predict(" ".join(pieces))], first, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("bert", Pooling("cls", normalize=True, max_len=100)),
        ("bert", Pooling("max")),
        ("roberta", Pooling(lower_case=True, prompts={"q": "A film, "}, default_prompt="q")),
        ("roberta", Pooling("lasttoken", normalize=True)),
    ],
)
def test_a_model_is_pooled_as_its_files_say(family, pooling, tmp_path):
    theirs = peer(saved_encoder(tmp_path / "old", pooling, family))
    expected = theirs.encode(TEXTS)
    theirs.save(str(tmp_path / "new"), create_model_card=False)
    for form in ("old", "new"):
        learn = load_pretrained(tmp_path / form)
        np.testing.assert_allclose(learn.embed(TEXTS), expected, atol=1e-5)
        np.testing.assert_allclose([*learn.predict_df(TEXTS).prediction], expected, atol=1e-5)
        assert learn.task.tokenizer.max_len == (pooling.max_len or 258 - 2 * (family == "roberta"))


def test_minilm_gives_the_vectors_of_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        learn = load_pretrained(name, device="cpu")
    except OSError:
        pytest.skip("MiniLM can't be downloaded")
    texts = ["Where is my card?", "", "  Zwölf Boxkämpfer\n", "very " * 254]
    np.testing.assert_allclose(learn.embed(texts), peer(name).encode(texts), atol=1e-5)
    assert learn.task.tokenizer.max_len == 256


def test_a_classifier_keeps_its_encoders_pooling(tmp_path):
    folder = saved_encoder(tmp_path / "base", Pooling("cls", normalize=True))
    learn = make_learner("classes", model=folder, path=tmp_path)
    expected = load_pretrained(folder).embed(TEXTS)
    learn.export()
    learn.save_pretrained(tmp_path / "tuned")
    (folder / "modules.json").unlink()
    for again in (
        learn,
        load_learner(tmp_path / "export.pkl"),
        load_pretrained(tmp_path / "tuned"),
    ):
        np.testing.assert_allclose(again.embed(TEXTS), expected, atol=1e-6)
        assert again.predict("a cat")[0] in ("bad", "good", "so-so")


@pytest.mark.parametrize("kind", ["sentence_transformers.models.Dense", "custom.Normalize"])
def test_an_unknown_module_is_refused_by_name(kind, tmp_path):
    file = saved_encoder(tmp_path, Pooling()) / "modules.json"
    file.write_text(json.dumps([*json.loads(file.read_text()), {"path": "2", "type": kind}]))
    classifier = make_learner("classes", model=tmp_path)
    attempts = [lambda: loaders(tok=tmp_path), lambda: embedder(model=tmp_path)]
    for attempt in (*attempts, lambda: load_pretrained(tmp_path), lambda: classifier.embed("a")):
        with pytest.raises(ValueError, match=kind.removeprefix("sentence_transformers.models.")):
            attempt()


@pytest.mark.parametrize("kind", KINDS)
def test_train_show_report_export_and_save(kind, tmp_path, capsys):
    learn = embedder(**KINDS[kind], path=tmp_path, max_len=24)
    assert learn.dls.describe().loc["rows split into windows", "train"] > 0
    before = learn.validate()
    learn.fit_default(4)
    assert learn.validate()[0] < before[0] and learn.validate()[1] > before[1]
    learn.fine_tune(1, 1e-4)
    capsys.readouterr()
    learn.dls.show_batch(max_n=2)
    learn.show_results(max_n=2)
    shown = capsys.readouterr().out
    assert "predicted" in shown and "[PAD]" not in shown
    assert len(learn.report()) == (6 if kind == "classes" else 1)
    pd.testing.assert_frame_equal(learn.report(), learn.report(TABLE))

    vectors, predicted = learn.embed(TEXTS), learn.predict_df(TABLE)
    cosines = (unit(vectors) * unit(learn.embed(TABLE.other))).sum(1)
    np.testing.assert_allclose(
        [*predicted.prediction], cosines if kind == "scores" else vectors, atol=1e-5
    )
    assert "score" not in predicted
    learn.export()
    learn.save_pretrained(tmp_path / "tuned")
    for again in (load_learner(tmp_path / "export.pkl"), load_pretrained(tmp_path / "tuned")):
        np.testing.assert_allclose(again.embed(TEXTS), vectors, atol=1e-6)
        np.testing.assert_allclose(
            [*again.predict_df(TABLE).prediction], [*predicted.prediction], atol=1e-6
        )
    fits = learn.dls.train_ds.texts.lengths <= 24
    np.testing.assert_allclose(
        peer(tmp_path / "tuned").encode(TEXTS)[fits], vectors[fits], atol=1e-5
    )


@pytest.mark.parametrize("merge", [True, False])
def test_adapters_train_and_are_saved(merge, tmp_path):
    folder = saved_encoder(tmp_path / "base", Pooling("cls", normalize=True))
    learn = embedder(model=folder, lora=2, pair_col="other")
    before = learn.embed(TEXTS)
    learn.fine_tune(1, 1e-2)
    learn.save_pretrained(tmp_path / "tuned", merge=merge)
    after = load_pretrained(tmp_path / "tuned").embed(TEXTS)
    np.testing.assert_allclose(after, learn.embed(TEXTS), atol=1e-5)
    assert not np.allclose(after, before, atol=1e-3)


def test_the_loss_of_pairs_is_that_of_sentence_transformers(tmp_path):
    learn = embedder(pair_col="other", bs=18)
    learn.save_pretrained(tmp_path)
    theirs = peer(tmp_path).eval()
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    features = [theirs.preprocess(column.tolist()) for column in (TABLE.text, TABLE.other)]
    expected = MultipleNegativesRankingLoss(theirs)(features, None).item()
    assert learn.validate()[0] == pytest.approx(expected, rel=1e-4)


def test_the_metrics_are_those_of_the_whole_set():
    learn = embedder(pair_col="other")
    texts, others = unit(learn.embed(TABLE.text)), unit(learn.embed(TABLE.other))
    assert learn.validate()[1] == np.mean((texts @ others.T).argmax(1) == np.arange(18))
    correlation = spearmanr((texts * others).sum(1), TABLE.stars).statistic
    assert embedder(**KINDS["scores"]).validate()[1] == pytest.approx(correlation)

    # A copy is no neighbour, and a text without a classmate is not scored.
    table = pd.concat([TABLE, TABLE[:1]]).assign(label=[*TABLE.label[:17], "alone", "bad"])
    vectors, names = unit(learn.embed(table)), table.label.to_numpy()
    is_copy = np.equal.outer(*[table.text.to_numpy()] * 2)
    is_right = names[np.where(is_copy, -2, vectors @ vectors.T).argmax(1)] == names
    assert embedder(table, label_col="label").validate()[1] == is_right[names != "alone"].mean()


@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["a cat", "A  cat"], "pair_col": ["dog", "sat"]},
        {"text": ["a cat", "ran"], "pair_col": ["dog", "dog"]},
        {"text": ["a cat", "dog"], "pair_col": ["dog", "sat"]},
        {"text": ["a cat", "a cat"], "label_col": ["good", "bad"]},
    ],
)
def test_a_copy_is_never_a_negative(columns):
    keywords = {name: name for name in columns if name != "text"}
    assert embedder(pd.DataFrame(columns), **keywords).validate()[0] == 0
    distinct = pd.DataFrame(columns | {"text": ["a cat", "on the"]})
    distinct = distinct.assign(pair_col=["dog", "sat"])
    assert embedder(distinct, **keywords).validate()[0] > 0


def test_a_text_is_paired_within_its_class_and_contrasted_with_others():
    learn = embedder(label_col="label", bs=18)
    inputs, keys = learn.dls.one_batch()
    class_of = dict(zip(keys[:, 0].tolist(), keys[:, 2].tolist(), strict=True))
    assert [class_of[key] for key in keys[:, 1].tolist()] == keys[:, 2].tolist()
    assert (keys[:, 0] != keys[:, 1]).all()
    vectors = learn.model(inputs).detach()
    logits = 20 * torch.cosine_similarity(vectors[:, None, 0], vectors[None, :, 1], dim=2)
    is_rival = (keys[:, 2, None] != keys[:, 2]) | torch.eye(18, dtype=torch.bool)
    expected = (logits.exp() * is_rival).sum(1).log() - logits.diag()
    assert learn.loss_func(vectors, keys).item() == pytest.approx(expected.mean().item(), rel=1e-4)


def test_batches_mix_lengths_and_classes():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[:8], n)) for n in [5] * 64 + [200] * 64]
    table = pd.DataFrame({"text": texts, "label": ["short"] * 64 + ["long"] * 64})
    dls = loaders(table, label_col="label", bs=None, max_len=256)
    for _, keys in (*dls.train, *dls.valid):
        assert len(keys) == 32 and 6 <= keys[:, 2].sum() <= 26


def test_a_large_batch_runs_twice_for_the_same_gradients(monkeypatch):
    def gradients():
        learn = embedder(model=make_model("bert", ""), pair_col="other", max_len=12)
        learn.model.train()
        torch.manual_seed(0)
        inputs, keys = learn.dls.one_batch()
        learn.loss_func(learn.model(inputs, Step(keys)).logits, keys).backward()
        return [x.grad for x in learn.model.parameters() if x.grad is not None]

    once = gradients()
    monkeypatch.setattr(vectors_module, "USUAL_TOKENS", 10)
    torch.testing.assert_close(gradients(), once)


def test_a_random_split_shares_no_text():
    words = [
        " ".join(pair) for pair in np.array(np.meshgrid(WORDS[:8], WORDS[:8])).T.reshape(-1, 2)
    ]
    chains = [(words[n + step], words[n + step + 1]) for n in range(0, 64, 4) for step in range(3)]
    dls = loaders(pd.DataFrame(chains, columns=["text", "other"]), pair_col="other", valid=0.25)
    train, valid = (set(dl.dataset.items.to_numpy().ravel()) for dl in dls.loaders)
    assert len(dls.valid_ds) == 12 and not train & valid


@pytest.mark.parametrize("kind", KINDS)
def test_missing_values_in_a_file(kind, tmp_path):
    table = TABLE[["text", "other", "label", "stars"]].round(1)
    table.loc[3, list(KINDS[kind].values())[-1]] = None
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    with pytest.raises(ValueError, match="in row 3, .* is missing"):
        loaders(path, valid=0, **KINDS[kind])
    dls = loaders(path, valid=0, missing="skip", **KINDS[kind])
    assert dls.describe().loc["rows left out: missing value", "train"] == 1
    clean = loaders(table.drop(3), valid=0, **KINDS[kind])
    assert dls.train.fingerprint() == clean.train.fingerprint()


def test_what_cannot_be_learned_is_refused():
    for call in (embedder().fit_default, lambda: embedder().fit(1), embedder().report):
        with pytest.raises(ValueError, match="pass pair_col= or label_col="):
            call()
    with pytest.raises(ValueError, match="must hold one class in each row"):
        loaders(label_col="stars")
    with pytest.raises(ValueError, match="in row 0, the label 'bad' is neither"):
        loaders(pair_col="other", label_col="label")
    with pytest.raises(ValueError, match="in row 1, 'text' is missing"):
        embedder().embed(["a cat", None])


def test_an_interrupted_run_resumes(tmp_path, capsys):
    check_resume(lambda: embedder(model=make_model("bert", ""), label_col="label"), tmp_path)
    assert "after 4 steps" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork on Linux")
@pytest.mark.parametrize("kind", ["pairs", "classes"])
def test_two_processes_agree_with_one(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(vectors_module, "USUAL_TOKENS", 10 if kind == "pairs" else 4096)
    check_ranks(lambda: embedder(**KINDS[kind]), tmp_path)


def test_a_report_without_two_texts_of_any_class_has_only_the_loss():
    report = embedder(label_col="label", valid=TABLE[:3]).report()
    assert report.loss.item() > 0 and np.isnan(report.nearest_accuracy.item())


def test_a_saved_classifier_becomes_an_embedder_without_its_layer_for_the_mean(tmp_path):
    learn = make_learner("classes")
    expected = learn.embed(TEXTS)
    assert "mean states" in learn.task.start_fit(learn)[-1]
    learn.save_pretrained(tmp_path)
    np.testing.assert_allclose(embedder(model=tmp_path).embed(TEXTS), expected, atol=1e-5)


def test_a_model_that_is_saved_over_another_inherits_none_of_its_files(tmp_path, monkeypatch):
    base = saved_encoder(tmp_path / "base", Pooling("cls", normalize=True))
    embedder(model=base).save_pretrained(folder := tmp_path / "tuned")
    (folder / "notes.txt").write_text("mine")
    earlier = {path: path.read_bytes() for path in folder.rglob("*.*")}
    learn = make_learner("classes", tok=make_tokenizer("bert", chat_template=None))

    def fill_the_disk(*args, **kwargs):
        raise OSError("no space left")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="no space left"):
        patched.setattr(type(learn.task.tokenizer.own), "save_pretrained", fill_the_disk)
        learn.save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == earlier

    learn.save_pretrained(folder)
    again = load_pretrained(folder)
    np.testing.assert_allclose(again.embed(TEXTS), learn.embed(TEXTS), atol=1e-6)
    assert again.task.tokenizer.own.chat_template is None and (folder / "notes.txt").exists()


def test_batches_without_negatives_are_refused():
    with pytest.raises(ValueError, match="no negatives; raise bs="):
        TransformerDataLoaders.for_embeddings(
            {"text": ["a cat", "a dog"], "other": ["yes", "no"]},
            make_tokenizer("bert"),
            pair_col="other",
            valid=0,
            bs=1,
        )
