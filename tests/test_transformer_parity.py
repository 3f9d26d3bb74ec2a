"""Batches of unequal texts give what transformers gives for one example at a time."""

import numpy as np
import peft
import pytest
import torch
from transformer_cases import make_learner, make_model, make_table, make_tokenizer, rows_of

TABLE = make_table()
DECODERS = ["gpt2", "llama", "mistral"]


def tensors(encoding, **more):
    return {name: torch.tensor([values]) for name, values in {**encoding, **more}.items()}


def check(learn, examples, activation=lambda logits: logits.softmax(-1)):
    "`examples` holds the model's arguments for each row, labels included, and the row's weight."
    model = learn.model.transformer
    outputs = [model(**arguments) for arguments, _ in examples]
    weights = [weight for _, weight in examples]
    loss = sum(out.loss * n for out, n in zip(outputs, weights, strict=True) if n) / sum(weights)
    assert learn.validate()[0] == pytest.approx(loss.item(), abs=1e-4)
    predictions, _, losses = learn.get_preds(with_loss=True)
    for ours, our_loss, theirs, n in zip(predictions, losses, outputs, weights, strict=True):
        expected = activation(theirs.logits[0])
        assert torch.allclose(ours[: len(expected)], expected, atol=1e-4)
        assert not n or our_loss.item() == pytest.approx(theirs.loss.item(), abs=1e-4)
    return loss


def check_gradients(learn, loss):
    "One training step on the whole table, without dropout, has the gradient of `loss`."
    weights = [weight for group in learn.model.groups for weight in group]
    expected = torch.autograd.grad(loss, weights, materialize_grads=True)
    learn.dl = learn.dls.valid.new(bs=len(TABLE))
    learn.create_opt()
    found = []
    learn._step = lambda: found.extend(weight.grad for weight in weights)
    learn("before_fit")
    learn.training, learn.n_iter, learn.n_epoch = True, 1, 1
    learn.one_batch(0, learn.dl.one_batch())
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.allclose(0 * theirs if ours is None else ours, theirs, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", *DECODERS, "t5", "bart", "xlnet"])
def test_classes(family):
    learn, tok = make_learner("classes", family), make_tokenizer(family)
    examples = [(tensors(tok(x), labels=row % 3), 1) for row, x in enumerate(TABLE.text)]
    check_gradients(learn, check(learn, examples))


@pytest.mark.parametrize("family", DECODERS[:2])
def test_a_text_may_end_in_the_token_that_pads(family):
    tok = make_tokenizer(family)
    table = TABLE.assign(text=TABLE.text + tok.eos_token)
    learn = make_learner("classes", family, data=table)
    check(learn, [(tensors(tok(x), labels=row % 3), 1) for row, x in enumerate(table.text)])


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_pairs_cut_to_a_length(family):
    learn, tok = make_learner("pairs", family, max_len=24), make_tokenizer(family)
    pairs = [tok(row.text, row.other, truncation=True, max_length=24) for row in TABLE.itertuples()]
    assert len({len(pair.input_ids) for pair in pairs}) > 1
    check(learn, [(tensors(pair, labels=row % 3), 1) for row, pair in enumerate(pairs)])


def test_several_labels_and_regression():
    tok = make_tokenizer("bert")
    flags = [[float(x in topics) for x in ("art", "news", "sport")] for topics in TABLE.topics]
    for task, labels, activation in [("topics", flags, torch.sigmoid), ("stars", TABLE.stars, abs)]:
        examples = [(tensors(tok(x), labels=y), 1) for x, y in zip(TABLE.text, labels, strict=True)]
        check(make_learner(task), examples, torch.clone if task == "stars" else activation)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_tags(family):
    learn, tok, examples = make_learner("tags", family), make_tokenizer(family), []
    for row in TABLE.itertuples():
        encoding = tok(row.tokens, is_split_into_words=True)
        words = encoding.word_ids()
        labels = [
            -100 if word in (None, before) else ["B-city", "O"].index(row.tags[word])
            for before, word in zip([None, *words], words, strict=False)
        ]
        examples.append((tensors(encoding, labels=labels), len(row.tags)))
    check_gradients(learn, check(learn, examples))


@pytest.mark.parametrize("family", ["t5", "bart", "m2m_100"])
def test_seq2seq(family):
    learn, tok = make_learner("seq2seq", family, prefix="the "), make_tokenizer(family)
    rows = [tok("the " + row.text, text_target=row.other) for row in TABLE.itertuples()]
    check_gradients(learn, check(learn, [(tensors(row), len(row.labels)) for row in rows]))
    model, sources = learn.model.transformer, [tensors(tok("the " + x)) for x in TABLE.text[:4]]
    written = [model.generate(**source, max_new_tokens=4)[0] for source in sources]
    expected = tok.batch_decode(written, skip_special_tokens=True)
    assert learn.generate(TABLE.text[:4], max_new_tokens=4) == expected


@pytest.mark.parametrize("family", DECODERS)
def test_causal(family):
    learn, tok = make_learner("causal", family), make_tokenizer(family)
    rows = [tok(text) for text in TABLE.text]
    ended = [tok(text + tok.eos_token) for text in TABLE.text]
    examples = [(tensors(row, labels=row.input_ids), len(row.input_ids) - 1) for row in ended]
    check_gradients(learn, check(learn, examples))
    model = learn.model.transformer
    written = [model.generate(**tensors(row), max_new_tokens=4)[0] for row in rows[:4]]
    expected = tok.batch_decode(written, skip_special_tokens=True)
    assert learn.generate(TABLE.text[:4], max_new_tokens=4) == expected


def test_a_learned_prompt_shifts_no_target():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(make_model("llama", "CausalLM"), config)
    ids = make_tokenizer("llama")(TABLE.text[0]).input_ids
    loss = model(**tensors({"input_ids": ids}, labels=[-100, *ids[1:]])).loss
    learn = make_learner("causal", "llama", model, data=TABLE[:1], eos=False)
    assert learn.validate()[0] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_masked(family):
    learn, tok, examples = make_learner("masked", family), make_tokenizer(family), []
    for text, (inputs, targets) in zip(TABLE.text, rows_of(learn.dls.valid), strict=True):
        labels = np.array(targets[: len(inputs["input_ids"])])
        assert np.where(labels < 0, inputs["input_ids"], labels).tolist() == tok(text).input_ids
        examples.append((tensors(inputs, labels=labels.tolist()), int((labels >= 0).sum())))
    check_gradients(learn, check(learn, examples))


@pytest.mark.parametrize("family", DECODERS)
def test_chats(family):
    learn, tok, examples = make_learner("chats", family), make_tokenizer(family), []
    marked = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    for chat in TABLE.messages:
        row = tok.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
        counted = row.pop("assistant_masks")
        labels = np.where(counted, row["input_ids"], -100).tolist()
        examples.append((tensors(row, labels=labels), sum(counted)))
    check_gradients(learn, check(learn, examples))

    prompts, expected = [chat[:-1] for chat in TABLE.messages[:4]], []
    for prompt in prompts:
        row = tok.apply_chat_template(prompt, add_generation_prompt=True)
        ids = learn.model.transformer.generate(**tensors(row), max_new_tokens=4)[0]
        expected.append(tok.decode(ids[len(row["input_ids"]) :], skip_special_tokens=True))
    assert learn.generate(prompts, max_new_tokens=4) == expected


@pytest.mark.parametrize("task", ["pairs", "tags", "seq2seq", "causal", "masked", "chats"])
def test_the_model_itself_reads_a_batch(task):
    learn = make_learner(task, bs=len(TABLE))
    inputs, targets = learn.dls.valid.one_batch()
    logits = learn.model.transformer(**inputs).logits
    assert logits.shape[:-1] == targets.shape
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
    assert learn.validate()[0] == pytest.approx(loss.item(), abs=1e-4)
