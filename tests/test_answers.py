"""`for_answers`, against a plain loop over a tokenizer's own windows."""

import json
import sys

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from fastai.learner import load_learner
from transformer_cases import (
    WORDS,
    check_ranks,
    check_resume,
    make_model,
    make_tokenizer,
    quiet_learner,
)

from nlpdl import TransformerDataLoaders, load_pretrained
from nlpdl.pretrained.answering.squad import exact_match, f1

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:.*CUDA is not available")


def questions(n=12):
    'Contexts of many lengths, in which "a cat" is the answer. Every fourth has none.'
    rng, rows = np.random.default_rng(0), []
    for row in range(n):
        before, after = (" ".join(rng.choice(WORDS[3:8], rng.integers(1, 30))) for _ in range(2))
        answers = [{"text": "a  Cat", "answer_start": len(before) + 1}] * (row % 4 > 0)
        context = f"{before} {'a  Cat' if answers else 'the'} {after}"
        rows.append(
            {"question": " ".join(WORDS[3 : 4 + row % 3]), "context": context, "answers": answers}
        )
    return pd.DataFrame(rows)


TABLE = questions()
ANSWERED = TABLE[TABLE.answers.map(bool)].reset_index(drop=True)


def loaders(data=TABLE, family="bert", **keywords):
    own = {"valid": data, "bs": 5, "seed": 0, "device": "cpu"} | keywords
    return TransformerDataLoaders.for_answers(data, make_tokenizer(family), **own)


def answerer(data=TABLE, family="bert", model=None, **keywords):
    model = model or make_model(family, "QuestionAnswering")
    return quiet_learner(loaders(data, family, **keywords), model, precision="float32")


def own_windows(tok, question, context, max_len):
    room = (
        max_len
        - len(tok(question, "x")["input_ids"])
        + len(tok("x", add_special_tokens=False)["input_ids"])
    )
    options = {"truncation": "only_second", "max_length": max_len, "stride": min(room // 2, 128)}
    return tok(question, context, return_overflowing_tokens=True, **options).encodings


def plain_answer(learn, question, context):
    tok, best, null = learn.task.tokenizer.own, (-np.inf, 0, 0), np.inf
    for window in own_windows(tok, question, context, learn.task.tokenizer.max_len):
        types = torch.tensor([window.type_ids]) * ("token_type_ids" in tok.model_input_names)
        out = learn.model.transformer(torch.tensor([window.ids]), token_type_ids=types)
        starts, ends = out.start_logits[0].tolist(), out.end_logits[0].tolist()
        null = min(null, starts[0] + ends[0])
        inside = [n for n, part in enumerate(window.sequence_ids) if part == 1]
        for a, b in ((a, b) for a in inside for b in inside if 0 <= b - a < 30):
            best = max(best, (starts[a] + ends[b], window.offsets[a][0], window.offsets[b][1]))
    return "" if learn.task.may_abstain and null >= best[0] else context[best[1] : best[2]].strip()


@pytest.mark.parametrize(
    ("family", "max_len", "abstains"),
    [("bert", 20, True), ("bert", 200, False), ("roberta", 20, False)],
)
def test_answers_and_scores_are_those_of_a_plain_loop(family, max_len, abstains):
    table = TABLE if abstains else ANSWERED
    learn = answerer(table, family, max_len=max_len)
    learn.fit(1, 3e-3)
    learn.model.eval()
    assert learn.task.may_abstain == abstains
    expected = [
        plain_answer(learn, *row) for row in zip(table.question, table.context, strict=True)
    ]
    predicted = learn.predict_df(table.drop(columns="answers"))
    assert predicted.prediction.tolist() == expected
    assert any(expected) and all(expected) != abstains
    found = learn.predict((table.question[1], table.context[1]))
    assert list(found) == ["answer", "start", "end", "score"]
    assert found["answer"] == table.context[1][found["start"] : found["end"]] == expected[1]
    assert 0 < found["score"] == pytest.approx(predicted.score[1], rel=1e-3)
    true = [["a cat"] * len(answers) for answers in table.answers]
    scores = [np.mean(list(map(score, expected, true))) for score in (exact_match, f1)]
    assert list(learn.validate()[1:]) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("predicted", "true", "scores"),
    [
        ("An apple, a DAY!", ["apple day"], (1, 1)),
        ("apple-day", ["apple day"], (0, 0)),
        ("day day apple", ["day", "pear"], (0, 0.5)),
        ("the theatre", ["atre", "theatre"], (1, 1)),
        ("", ["the", "day"], (0, 0)),
        ("The", [], (1, 1)),
        ("day", [], (0, 0)),
    ],
)
def test_the_scores_are_squads(predicted, true, scores):
    assert (exact_match(predicted, true), f1(predicted, true)) == scores


def test_every_window_is_trained_on_with_the_answer_that_it_holds():
    dls, tok = loaders(max_len=20), make_tokenizer("bert")
    found = [
        (ids[mask == 1].tolist(), tok.decode(ids[first : last + 1]))
        for inputs, targets in dls.train
        for ids, mask, (first, last) in zip(
            inputs["input_ids"], inputs["attention_mask"], targets, strict=True
        )
    ]
    pairs = zip(TABLE.question, TABLE.context, strict=True)
    windows = [window.ids for pair in pairs for window in own_windows(tok, *pair, 20)]
    expected = [(ids, "a cat" if "a cat" in tok.decode(ids) else "[CLS]") for ids in windows]
    assert sorted(found) == sorted(expected) and len(found) > 2 * len(TABLE)


def test_later_answers_and_long_ones_are_targets_too():
    tok, filler = make_tokenizer("bert"), "dog " * 40

    def targets(answers):
        row = {"question": "a", "context": f"cat {filler}sat", "answers": answers}
        inputs, spans = loaders([row], max_len=12, bs=99, shuffle=False).one_batch()
        return [
            tok.decode(ids[a : b + 1])
            for ids, (a, b) in zip(inputs["input_ids"], spans, strict=True)
        ]

    assert set(targets(["cat", "sat"])) == {"cat", "sat", "[CLS]"}
    assert all(text.startswith("dog") for text in targets(filler))


def test_the_loss_is_the_models_own_and_ignores_padding():
    learn, losses = answerer(), []
    for inputs, targets in learn.dls.valid.new(bs=1):
        own = learn.model.transformer(
            **inputs, start_positions=targets[:, 0], end_positions=targets[:, 1]
        )
        losses.append(own.loss.item())
    assert learn.validate()[0] == pytest.approx(np.mean(losses), rel=1e-4)
    probabilities, _, each = learn.get_preds(with_loss=True)
    assert each.mean().item() == pytest.approx(np.mean(losses), rel=1e-4)
    is_padding = np.arange(probabilities.shape[1]) >= learn.dls.valid_ds.lengths[:, None]
    assert not probabilities[torch.tensor(is_padding)].any()
    fixed = answerer(shapes=[(5, 40), (5, 80)])
    assert list(fixed.validate()) == pytest.approx(list(learn.validate()), rel=1e-4)


def test_train_show_report_export_and_save(tmp_path, capsys):
    model = make_model("bert", "QuestionAnswering", initializer_range=0.02, hidden_dropout_prob=0)
    learn = answerer(model=model, max_len=20, path=tmp_path)
    learn.fit_default(6)
    assert learn.report()[["exact_match", "f1"]].to_numpy().tolist() == [[1, 1]]
    capsys.readouterr()
    learn.dls.show_batch()
    assert "a cat" in capsys.readouterr().out
    learn.show_results(max_n=12, shuffle=False)
    lines = capsys.readouterr().out.splitlines()
    assert any(line.split()[-4:] == ["a", "cat"] * 2 for line in lines)
    assert learn.dls.describe().loc["rows split into windows", "train"] > 6

    context = "dog sat ran on in " * 100 + "A\ncat ran on dog in sat on"
    found = learn.predict(("dog", context))
    assert (found["answer"], found["start"]) == ("A\ncat", 1800)
    learn.export()
    learn.save_pretrained(tmp_path / "tuned")
    for again in (load_learner(tmp_path / "export.pkl"), load_pretrained(tmp_path / "tuned")):
        pd.testing.assert_frame_equal(again.predict_df(TABLE), learn.predict_df(TABLE))
    (tmp_path / "tuned" / "nlpdl.json").unlink()
    by_head = load_pretrained(tmp_path / "tuned")
    short = ("dog", "dog sat a cat ran on")
    assert by_head.predict(short)["score"] == pytest.approx(
        answerer(ANSWERED, model=model).predict(short)["score"]
    )
    assert by_head.embed(["a cat"]).shape == (1, 16)


def squad_document():
    paragraphs = [
        {
            "context": row.context,
            "qas": [{"id": str(n), "question": row.question, "answers": row.answers}],
        }
        for n, row in TABLE.iterrows()
    ]
    paragraphs[0]["qas"][0] |= {"is_impossible": True, "plausible_answers": [{"text": "dog"}]}
    return {
        "version": "2",
        "data": [{"title": "A", "paragraphs": paragraphs[:5]}, {"paragraphs": paragraphs[5:]}],
    }


def test_every_form_of_the_data_gives_the_same_batches(tmp_path):
    datasets = pytest.importorskip("datasets")
    texts = TABLE.answers.map(lambda answers: [x["text"] for x in answers])
    starts = TABLE.answers.map(lambda answers: [x["answer_start"] for x in answers])
    columns = [{"text": a, "answer_start": b} for a, b in zip(texts, starts, strict=True)]
    dataset = datasets.Dataset.from_pandas(TABLE.assign(answers=columns))
    flat = TABLE.assign(
        answers=texts.map(lambda x: x[0] if x else "[]"), answer_start=starts.str[0]
    )
    (tmp_path / "a.json").write_text(json.dumps(squad_document()))
    (tmp_path / "b.json").write_text(json.dumps(squad_document(), indent=1), encoding="utf-8-sig")
    TABLE.to_csv(tmp_path / "c.csv", index=False)
    TABLE.to_json(tmp_path / "d.jsonl", orient="records", lines=True)
    TABLE.to_parquet(tmp_path / "e.parquet")
    dataset.to_csv(tmp_path / "f.csv")
    flat.to_csv(tmp_path / "g.csv", index=False)
    forms = [squad_document(), squad_document()["data"], dataset, flat, TABLE.assign(answers=texts)]
    expected = loaders().train.fingerprint()
    for form in (*forms, *sorted(tmp_path.iterdir())):
        assert loaders(form).train.fingerprint() == expected, form
    assert answerer().predict_df(tmp_path / "a.json").id.tolist() == list(map(str, range(12)))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([{"text": "a  Cat", "answer_start": 0}], "the answer 'a  Cat' isn't at its offset 0"),
        ([{"text": "a  Cat", "answer_start": 10**6}], "the answer .* isn't at its offset"),
        ([{"text": "a", "answer_start": np.inf}], "the offset inf of the answer 'a' is no"),
        ("Paris", "the answer 'Paris' isn't in the context"),
        ({"text": ["a", "a"], "answer_start": [0]}, "there are 2 answers, but 1 offsets"),
        ([{"answer": "a"}], 'the answer .* has no "text"'),
        ([""], "an answer has no text"),
        (None, "'answers' is missing"),
    ],
)
def test_a_bad_answer_names_its_row(cell, message):
    cells = TABLE.answers.tolist()
    cells[2], cells[7] = None, cell
    with pytest.raises(ValueError, match=f"in row 7, {message}"):
        if cell is None:
            loaders(TABLE.assign(answers=[*TABLE.answers[:7], *cells[7:]]), valid=0)
        loaders(TABLE.assign(answers=cells), valid=0, missing="skip")


def test_a_random_split_keeps_a_contexts_questions_together():
    table = pd.concat([TABLE.assign(question=word) for word in WORDS[:4]])
    dls = loaders(table, valid=0.25)
    assert len(dls.valid_ds) == 12
    assert not set(dls.train_ds.items.context) & set(dls.valid_ds.items.context)


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize(
    "lora", [2, peft.LoraConfig(task_type="QUESTION_ANS", target_modules=["value"])]
)
def test_adapters_read_the_token_types_as_the_plain_model_does(lora, merge, tmp_path):
    plain = answerer()
    plain.save_pretrained(tmp_path / "base")
    learn = quiet_learner(loaders(), tmp_path / "base", lora=lora)
    pd.testing.assert_frame_equal(learn.predict_df(TABLE), plain.predict_df(TABLE), atol=1e-5)
    learn.fit(1, 1e-2)
    learn.save_pretrained(tmp_path / "tuned", merge)
    found = load_pretrained(tmp_path / "tuned").predict_df(TABLE)
    pd.testing.assert_frame_equal(found, learn.predict_df(TABLE), atol=1e-4)


def test_rows_that_do_not_fit():
    table = TABLE.assign(question=["a"] * 5 + ["a " * 15] + ["a"] * 6)
    with pytest.raises(ValueError, match="in row 5, the question leaves too little"):
        loaders(table, valid=0, max_len=20)
    assert loaders(table, valid=0, max_len=20, too_long="skip").train_ds.lengths.max() <= 20
    cutting = answerer(ANSWERED, max_len=20, too_long="truncate")
    assert len(cutting.dls.train.get_idxs()) == len(ANSWERED)
    assert cutting.predict(("a", "dog " * 50))["end"] <= 4 * 16


def test_an_interrupted_run_resumes(tmp_path, capsys):
    check_resume(lambda: answerer(max_len=30, bs=8), tmp_path)
    assert "after 4 steps" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork on Linux")
def test_two_processes_agree_with_one(tmp_path):
    check_ranks(lambda: answerer(max_len=30), tmp_path)
