"""Long rows are read in windows: nothing is lost, and users see rows."""

import sys
from collections import Counter
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from fastai.callback.training import GradientAccumulation
from fastai.interpret import ClassificationInterpretation
from fastai.optimizer import SGD
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformer_cases import in_two_ranks, make_learner, make_model, make_table, quiet_learner

from nlpdl import TokenCorpus, Tokenize, TransformerDataLoaders
from nlpdl.plans.row_windows import pair_windows

SPECIAL = {f"{role}_token": f"[{role}]" for role in ("pad", "unk", "cls", "sep", "mask", "eos")}
N_WORDS, FIRST_WORD = 400, len(SPECIAL) + 2
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} [eos] {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def numbered_tokenizer(single="[cls] $A [sep]"):
    "One token for each of the words w0, w1 and so on, so that an id tells where it came from."
    tokens = [*SPECIAL.values(), "user", "assistant", *(f"w{n}" for n in range(N_WORDS))]
    backend = Tokenizer(models.WordLevel({x: id for id, x in enumerate(tokens)}, "[unk]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ids = [(token, tokens.index(token)) for token in SPECIAL.values()]
    backend.post_processor = processors.TemplateProcessing(single, "[cls] $A [sep] $B [sep]", ids)
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **SPECIAL)


ENCODER, DECODER = numbered_tokenizer(), numbered_tokenizer("[cls] $A")
Loaders = TransformerDataLoaders


def numbered_texts(lengths):
    "Texts of these lengths, in which no word occurs twice."
    parts = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return [" ".join(f"w{n}" for n in part) for part in parts]


def small(family, head, **options):
    return make_model(family, head, vocab_size=len(ENCODER), pad_token_id=0, **options)


def one_epoch(dl, n_ranks, n_before):
    "The batches of all ranks, each of which stops after `n_before` batches and resumes."
    for rank in range(n_ranks):
        first, second = (dl.new(rank=rank, world_size=n_ranks) for _ in range(2))
        before = [
            batch for _, batch in zip(range(min(n_before, len(first) - 1)), first, strict=False)
        ]
        second.load_state_dict(first.state_dict())
        yield from [*before, *second]


def counted_words(task, texts, options):
    "Loaders of `texts`, and a function that gives the words which count in a batch."
    words = [text.split() for text in texts]
    if task in ("labels", "masked"):
        table = pd.DataFrame({"text": texts, "label": np.arange(len(texts), dtype=float)})
        more = {"too_long": "split"} if task == "labels" else {"mask": 1 - 1e-9}
        factory = Loaders.for_labels if task == "labels" else Loaders.for_lm
        dls = factory(table, ENCODER, valid=table, **options, **more)
        return dls, lambda x, y: x["input_ids"].flatten() if task == "labels" else y.flatten()
    if task == "tags":
        table = pd.DataFrame({"tokens": words, "tags": [["O"] * len(x) for x in words]})
        dls = Loaders.for_tags(table, ENCODER, classes=["O", "B-x"], valid=table, **options)
        return dls, lambda x, y: x["input_ids"][y >= 0]
    if task == "chats":
        question = {"role": "user", "content": "[mask]"}
        answers = [np.array_split(x, min(len(x), 3)) for x in words]
        chats = [
            [m for x in own for m in (question, {"role": "assistant", "content": " ".join(x)})]
            for own in answers
        ]
        return Loaders.for_chats(chats, DECODER, valid=chats, **options), lambda x, y: y.flatten()
    if task == "corpus":
        texts = TokenCorpus.from_texts(texts, Tokenize(DECODER), progress=False)
    return Loaders.for_lm(texts, DECODER, valid=texts, **options), lambda x, y: y.flatten()


@pytest.mark.parametrize("task", ["labels", "tags", "causal", "corpus", "masked", "chats"])
@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=5),
    max_len=st.integers(8, 24),
    n_ranks=st.integers(1, 3),
    n_before=st.integers(0, 3),
)
def test_every_target_counts_once(task, lengths, max_len, n_ranks, n_before):
    options = {"max_len": max_len, "max_tokens": 2 * max_len, "seed": 0, "device": "cpu"}
    dls, counted = counted_words(task, numbered_texts(lengths), options)
    assert len(dls.train_ds) == len(lengths)
    for dl in (dls.train, dls.valid):
        batches = list(one_epoch(dl, n_ranks, n_before))
        assert all(x["input_ids"].shape[1] <= max_len for x, _ in batches)
        assert all(x["input_ids"].numel() <= 2 * max_len for x, _ in batches)
        # So that ranks take equal steps, training repeats fewer batches than there are ranks.
        distinct = {str(x["input_ids"].tolist() + y.tolist()): (x, y) for x, y in batches}
        if dl.training:
            assert len(batches) - len(dl) < n_ranks
        ids = Counter(
            id
            for x, y in (distinct.values() if dl.training else batches)
            for id in counted(x, y).tolist()
        )
        words = {id - FIRST_WORD: n for id, n in ids.items() if id >= FIRST_WORD}
        assert words == dict.fromkeys(range(sum(lengths)), 1)
        if task in ("causal", "corpus"):
            assert ids[DECODER.eos_token_id] == len(lengths)


@given(lengths=st.tuples(st.integers(0, 40), st.integers(0, 40)), max_len=st.integers(5, 30))
def test_a_pair_is_cut_as_the_tokenizer_cuts_it_and_split_without_loss(lengths, max_len):
    first, second = (f" {text}" for text in numbered_texts(lengths))
    ids = np.array(ENCODER(first, second).input_ids)
    cut = pair_windows(np.array([lengths]), (1, 1, 1), max_len, split=False)
    expected = ENCODER(first, second, truncation=True, max_length=max_len).input_ids
    assert ids[cut.positions()[0]].tolist() == expected
    split = pair_windows(np.array([lengths]), (1, 1, 1), max_len, split=True)
    assert split.lengths.max() <= max_len
    assert set(split.positions().ravel()) - {-1} == set(range(len(ids)))


TEXTS = numbered_texts([40, 3, 23, 9, 70, 5])
REVIEWS = pd.DataFrame({"text": TEXTS, "label": ["bad", "good"] * 3})
QUIET = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def classifier(model=None, opt_func=SGD, **options):
    options = {"valid": REVIEWS, "max_len": 12, "too_long": "split", "device": "cpu"} | options
    model = model or small("bert", "SequenceClassification", **QUIET)
    return quiet_learner(
        Loaders.for_labels(REVIEWS, ENCODER, seed=0, **options), model, opt_func=opt_func
    )


def window_logits(model, text):
    "The logits of a text's windows of equal length, one window at a time."
    words, count = text.split(), -(-len(text.split()) // 10)
    pieces = [words[len(words) * n // count : len(words) * (n + 1) // count] for n in range(count)]
    return torch.cat([model(**ENCODER(" ".join(x), return_tensors="pt")).logits for x in pieces])


@pytest.mark.parametrize("limits", [{"bs": 1}, {"max_tokens": 36}, {"shapes": [(3, 12)]}])
def test_a_row_has_one_answer_from_all_its_windows(limits, capsys):
    learn = classifier(**limits)
    logits = torch.stack([window_logits(learn.model.transformer, x).mean(0) for x in TEXTS])
    labels = torch.tensor([0, 1] * 3)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(
        learn.get_preds(with_loss=True), (logits.softmax(-1), labels, losses)
    )
    accuracy = (logits.argmax(1) == labels).float().mean()
    assert list(learn.validate()) == pytest.approx(
        [losses.mean().item(), accuracy.item()], abs=1e-5
    )
    torch.testing.assert_close(learn.predict(TEXTS[4])[2], logits[4].softmax(-1))

    interpretation = ClassificationInterpretation.from_learner(learn)
    assert interpretation.confusion_matrix().sum() == 6
    interpretation.plot_top_losses(1)
    assert TEXTS[losses.argmax()] in capsys.readouterr().out
    learn.show_results(max_n=1, shuffle=False)
    shown = capsys.readouterr().out
    assert any(f"[cls] {TEXTS[row]} [sep]" in shown for row in (0, 4))


@pytest.mark.parametrize("how", ["one batch", "accumulated", "small steps"])
def test_a_row_weighs_the_same_however_long_it_is(how):
    learn = classifier(bs=64) if how == "one batch" else classifier(max_tokens=40)
    twin = deepcopy(learn.model.transformer)
    for row, text in enumerate(TEXTS):
        logits = window_logits(twin, text)
        labels = torch.full([len(logits)], row % 2)
        (torch.nn.functional.cross_entropy(logits, labels) / len(TEXTS)).backward()

    n_windows, rate = len(learn.dls.train.get_idxs()), 1e-4
    n_steps = len(learn.dls.train) if how == "small steps" else 1
    learn.fit(1, rate, wd=0, cbs=[GradientAccumulation(n_windows)] * (how == "accumulated"))
    moved = (twin.classifier.weight - learn.model.transformer.classifier.weight) / rate / n_steps
    torch.testing.assert_close(moved, twin.classifier.weight.grad, rtol=0.02, atol=2e-3)


def test_perplexity_is_that_of_the_whole_text_with_overlapping_context():
    dls = Loaders.for_lm(TEXTS, DECODER, valid=TEXTS, max_len=17, device="cpu")
    assert min((y >= 0).int().argmax(1).max() for _, y in dls.valid) >= 8
    assert max((y >= 0).int().argmax(1).max() for _, y in dls.train) == 1
    learn = quiet_learner(dls, small("gpt2", "CausalLM"))
    probabilities, targets = learn.get_preds()
    assert (targets >= 0).sum(1).tolist() == [len(text.split()) + 1 for text in TEXTS]
    right = probabilities[targets >= 0].gather(1, targets[targets >= 0][:, None])
    assert learn.validate()[1] == pytest.approx((-right.log().mean()).exp().item(), rel=1e-4)


def test_masks_are_filled_in_to_the_end_of_a_text():
    dls = Loaders.for_lm(TEXTS, ENCODER, mask=0.2, max_len=12, device="cpu")
    model = small("bert", "MaskedLM")
    model.cls.predictions.decoder.bias.data[FIRST_WORD + 399] = 100
    assert quiet_learner(dls, model).predict(f"{TEXTS[4]} [mask]") == f"{TEXTS[4]} w399"


def test_max_len_cuts_a_classifiers_text_and_a_source_but_nothing_else():
    def rule(factory, *arguments, **options):
        facts = factory(*arguments, valid=0, **options).describe().train
        return [facts["rows split into windows"], facts["rows cut"]]

    assert rule(Loaders.for_labels, REVIEWS, ENCODER, max_tokens=12) == [3, 0]
    assert rule(Loaders.for_labels, REVIEWS, ENCODER, max_len=12) == [0, 3]
    assert rule(Loaders.for_lm, REVIEWS, DECODER, max_len=12) == [3, 0]
    assert rule(Loaders.for_lm, REVIEWS, DECODER, max_len=12, too_long="truncate") == [0, 3]
    pairs = pd.DataFrame({"long": TEXTS, "short": "w1"})
    assert rule(Loaders.for_seq2seq, pairs, ENCODER, "long", "short", max_len=12) == [0, 3]
    for columns, limit in [(("long", "short"), "max_tokens"), (("short", "long"), "max_len")]:
        with pytest.raises(ValueError, match="in row 0, 42 tokens .* too_long="):
            Loaders.for_seq2seq(pairs, ENCODER, *columns, **{limit: 12})
    with pytest.raises(ValueError, match="in row 1, 72 tokens .* too_long="):
        Loaders.for_seq2seq(pairs, ENCODER, "short", "short", max_tokens=12).test_dl(TEXTS[3:5])
    with pytest.raises(ValueError, match="too_long must be one of"):
        Loaders.for_seq2seq(pairs, ENCODER, "long", "short", too_long="split")


def test_the_default_window_and_batch_ignore_a_long_context():
    tok = deepcopy(DECODER)
    tok.model_max_length = 100_000
    dls = Loaders.for_lm(["w1 " * 9000, *["w2 " * 500] * 20], tok, valid=0, device="cpu")
    assert max(targets.numel() for _, targets in dls.train) <= 4096


def test_windows_shrink_to_a_model_with_fewer_positions():
    model = small("bert", "SequenceClassification", max_position_embeddings=12, **QUIET)
    learn = classifier(model, max_len=None, too_long=None)
    torch.testing.assert_close(learn.get_preds()[0], classifier(model).get_preds()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork on Linux")
def test_two_ranks_join_windows_and_pass_what_one_of_them_lacks(tmp_path):
    "One rank gets a batch without targets, and the model has weights that no text reaches."

    def work():
        model = make_model("gpt2", "CausalLM", add_cross_attention=True)
        texts = ["", *make_table(3).text]
        language = make_learner("causal", model=model, data=texts, bs=1, eos=False)
        with language.distrib_ctx():
            language.fit(2)
        learn = classifier(max_tokens=24)
        with learn.distrib_ctx():
            learn.fit(1, 0.0)
            return list(learn.validate()), learn.get_preds()[0]

    alone = classifier(max_tokens=24)
    for found in in_two_ranks(work, tmp_path):
        torch.testing.assert_close(found, (list(alone.validate()), alone.get_preds()[0]))
