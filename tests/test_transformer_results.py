"""From a trained model to tables of predictions, scores and saved folders."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
import transformers as tf
from sklearn.metrics import classification_report, mean_absolute_error
from transformer_cases import TASKS, make_dls, make_learner, make_model, make_table, quiet_learner

from nlpdl import load_pretrained

TABLE = make_table()


def unlabelled(task):
    "Rows to predict, with an index and a column of their own."
    table = TABLE[:5].assign(ticket=["007", "008", "009", "010", "011"]).set_axis([9, 3, 3, 5, 1])
    table = table.assign(messages=[chat[:-1] for chat in table.messages])
    table = table.assign(text=table.text + " [MASK]") if task == "masked" else table
    return table.drop(columns=["label", "topics", "stars", "tags"])


def short_texts(learn):
    if learn.model.transformer.can_generate():
        learn.model.transformer.generation_config.max_new_tokens = 3
    return learn


@pytest.mark.parametrize("task", TASKS)
def test_predict_df_has_each_rows_own_prediction_also_from_a_saved_folder(task, tmp_path):
    options = {"max_len": 12, "too_long": "split"} if task in ("classes", "pairs", "tags") else {}
    options |= {"prefix": "the "} if task == "seq2seq" else {}
    learn, table = short_texts(make_learner(task, **options)), unlabelled(task)
    found = learn.predict_df(table)
    pd.testing.assert_frame_equal(found[table.columns], table)
    assert ("score" in found) == (task in ("classes", "pairs", "topics"))
    alone = pd.concat([learn.predict_df(table[row : row + 1]) for row in range(len(table))])
    pd.testing.assert_frame_equal(found, alone, atol=1e-4)

    learn.save_pretrained(tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.suffix in (".pkl", ".bin", ".pth")]
    pd.testing.assert_frame_equal(load_pretrained(tmp_path).predict_df(table), found)


def test_predict_df_reads_files_and_loses_no_row_or_column(tmp_path):
    learn = make_learner("classes")
    (tmp_path / "a.csv").write_text("score;text\n5;a cat\n4;\n", "utf-16")
    options = {"encoding": "utf-16", "prefix": "model_"}
    with pytest.raises(ValueError, match="column 'score' already; pass prefix="):
        learn.predict_df(tmp_path / "a.csv", encoding="utf-16")
    with pytest.raises(ValueError, match="in row 1, 'text' is missing"):
        learn.predict_df(tmp_path / "a.csv", **options)
    found = learn.predict_df(tmp_path / "a.csv", missing="skip", **options)
    name, _, probabilities = learn.predict("a cat")
    assert found.model_prediction[0] == name and pd.isna(found.model_prediction[1])
    assert found.model_score[0] == pytest.approx(probabilities.max().item())
    (tmp_path / "a.txt").write_text("a cat\nthe dog\n")
    assert learn.predict_df(tmp_path / "a.txt").text.tolist() == ["a cat", "the dog"]
    assert learn.predict_df([]).columns.tolist() == ["text", "prediction", "score"]


@pytest.mark.parametrize("task", ["classes", "topics"])
def test_the_report_on_classes_is_scikit_learns(task):
    learn = make_learner(task)
    _, true, chosen = learn.get_preds(with_decoded=True)
    names = list(learn.dls.vocab)
    options = {"target_names": names, "output_dict": True, "zero_division": 0}
    expected = classification_report(true.int(), chosen.int(), **options)
    for name in [*names, "macro avg", "weighted avg"]:
        assert learn.report().loc[name].tolist() == pytest.approx(list(expected[name].values()))
    assert learn.report(TABLE[:3]).support["macro avg"] == 3


def test_the_reports_of_other_tasks():
    learn = make_learner("stars")
    error = mean_absolute_error(TABLE.stars, learn.predict_df(TABLE).prediction)
    assert learn.report().loc["stars", "mae"] == pytest.approx(error, rel=1e-4)
    learn = make_learner("causal")
    assert learn.report().loc["all", "token_perplexity"] == pytest.approx(learn.validate()[1])
    with pytest.raises(ValueError, match="no validation rows"):
        make_learner("causal", valid=0).report()


def test_bleu_has_the_references_as_the_user_wrote_them():
    "This tokenizer writes lower case, and the references have capitals."
    table = TABLE.assign(other="the cat sat on a dog in Paris")
    learn = make_learner("seq2seq", "bert", make_model("t5", "Seq2SeqLM"), data=table)
    learn.model.transformer.generation_config.update(max_new_tokens=14, eos_token_id=3)
    learn.fit(10, 3e-2)
    expected = sacrebleu.corpus_bleu(learn.generate(table), [table.other.tolist()]).score
    assert 1 < expected < 100 and learn.report().loc["all", "bleu"] == pytest.approx(expected)


def test_thresholds_and_the_cut_are_saved(tmp_path):
    learn, text = make_learner("topics", max_len=8), "the cat sat on a dog in Paris " * 3
    learn.loss_func.thresh = torch.tensor([0.0, 1.0, 0.0])
    learn.save_pretrained(tmp_path)
    assert load_pretrained(tmp_path).predict(text)[0] == ["art", "sport"]
    (piped,) = tf.pipeline("text-classification", str(tmp_path))(text, truncation=True)
    assert piped["score"] == pytest.approx(learn.predict(text)[2].max().item(), abs=1e-5)
    assert learn.task.tokenizer.own.model_max_length > 8

    content = json.loads((tmp_path / "nlpdl.json").read_text())
    (tmp_path / "nlpdl.json").write_text(json.dumps(content | {"version": 2}))
    with pytest.raises(ValueError, match="upgrade nlpdl"):
        load_pretrained(tmp_path)


@pytest.fixture(scope="module")
def saved_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    make_learner("topics").save_pretrained(folder)
    return folder


def edited_copy(folder, new_folder, old, new):
    "A copy of a saved folder, with one piece of its nlpdl.json replaced."
    shutil.copytree(folder, new_folder, dirs_exist_ok=True)
    text = json.dumps(json.loads((folder / "nlpdl.json").read_text()))
    edited, n_found = re.subn(old, new, text, count=1)
    assert n_found
    (new_folder / "nlpdl.json").write_text(edited)
    return new_folder


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}$", ",}", "line 1 column"),
        (".+", "[]", "is damaged"),
        ('"max_len"', '"max_length"', "the key 'max_len' is missing"),
        (r'"max_len": \d+', '"max_len": "64"', "max_len must be"),
        (r'"max_len": \d+', '"max_len": 0', "max_len must be at least 1"),
        ('"version": 1', '"version": "one"', "version must be"),
        ('"Labels"', '"Label"', "there is no task 'Label'"),
        ('"scheme"', '"schema"', "the key 'scheme' is missing"),
        ('"n_outputs"', '"outputs"', "'outputs'"),
    ],
)
def test_a_mistake_in_an_edited_folder_is_named(old, new, cause, saved_folder, tmp_path):
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        load_pretrained(edited_copy(saved_folder, tmp_path, old, new))
    assert str(tmp_path / "nlpdl.json") in str(caught.value)


def test_a_valid_edit_of_a_folder_takes_effect(saved_folder, tmp_path):
    edited_copy(saved_folder, tmp_path, '"thresholds": 0.5', '"thresholds": [0, 1, 0]')
    assert load_pretrained(tmp_path).predict("a cat")[0] == ["art", "sport"]


def test_a_folder_without_settings_takes_texts_and_pairs(tmp_path):
    learn = make_learner("pairs")
    learn.save_pretrained(tmp_path)
    (tmp_path / "nlpdl.json").unlink()
    assert str(load_pretrained(tmp_path).predict(("a", "cat"))) == str(learn.predict(("a", "cat")))
    make_model("bert", "NextSentencePrediction").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="NextSentencePrediction, which has no head"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    "renamed", [{"bad": "zero"}, {"so-so": "SO-SO"}, {"bad": "good"}], ids=["new", "case", "fewer"]
)
def test_a_trained_head_keeps_its_classes_by_name(renamed, tmp_path):
    model = make_model("bert", "SequenceClassification", num_labels=3)
    model.classifier.bias.data[2] = 50
    make_learner("classes", model=model).save_pretrained(tmp_path)
    learn = quiet_learner(make_dls("classes", data=TABLE.replace(renamed), device="cpu"), tmp_path)
    assert learn.predict("a cat")[0].lower() == "so-so"
    learn.save_pretrained(tmp_path / "again")
    (piped,) = tf.pipeline("text-classification", str(tmp_path / "again"))("a cat")
    assert piped["label"].lower() == "so-so"


@pytest.mark.parametrize(
    "options", [{}, {"max_new_tokens": 9}, {"max_length": 30}, {"repetition_penalty": 3.0}], ids=str
)
def test_what_a_prompt_gets_does_not_depend_on_the_others(options):
    learn = make_learner("causal", model=make_model("gpt2", "CausalLM", n_positions=32))
    prompts = ["a", "the cat sat on", " cat" * (12 if "max_length" in options else 60)]
    together = learn.generate(prompts, **options)
    assert together == [learn.generate(prompt, **options)[0] for prompt in prompts]
    assert all(text.startswith(prompt) for text, prompt in zip(together, prompts, strict=True))
    with pytest.raises(ValueError, match="max_new_tokens=32 leaves no room"):
        learn.predict("a", max_new_tokens=32)


def test_fastais_report_on_a_tagger_counts_only_words(capsys):
    from fastai.interpret import ClassificationInterpretation

    learn = make_learner("tags")
    learn.model.transformer.classifier.bias.data[1] = 50
    ClassificationInterpretation.from_learner(learn).print_classification_report()
    tags = np.concatenate(TABLE.tags)
    line = next(x for x in capsys.readouterr().out.splitlines() if x.split()[:1] == ["O"]).split()
    assert (line[1], int(line[-1])) == (f"{np.mean(tags == 'O'):.2f}", np.sum(tags == "O"))


@pytest.mark.parametrize("task", ["classes", "causal"])
def test_tensorboard_gets_the_graph_the_losses_and_some_results(task, tmp_path):
    from fastai.callback.tensorboard import TensorBoardCallback
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    make_learner(task).fit(1, cbs=(board := TensorBoardCallback(tmp_path)))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Tags()["graph"] and {"train_loss", "valid_loss"} <= {*events.Tags()["scalars"]}
    (shown,) = events.Tensors("Sample results/text_summary")
    assert shown.tensor_proto.string_val[0].split()[:3] == [b"text", b"target", b"predicted"]
    assert board.log_preds


def test_strings_name_files_only_where_labels_are_needed(tmp_path):
    TABLE.to_csv(name := str(tmp_path / "a.csv"), index=False)
    dls = make_dls("classes", "roberta", data=[name, name])
    assert len(dls.train_ds) == 24 and dls.test_dl([name]).items.text.tolist() == [name]


def test_threads_may_share_a_learner():
    learn, texts = make_learner("classes"), TABLE.text.tolist() * 3

    def answers(text):
        return learn.predict(text)[2], learn.embed([text])

    expected = [answers(text) for text in texts]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(answers, texts)), expected)


def test_an_option_that_predict_df_lacks_is_not_ignored():
    with pytest.raises(TypeError, match="no option text_col="):
        make_learner("classes").predict_df(make_table(), text_col="other")
