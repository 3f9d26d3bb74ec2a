"""The fast step and the loss in pieces give the stock model's loss and gradients."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers as tf
from scipy.stats import binomtest

from nlpdl.pretrained.tasks.causal import Causal
from nlpdl.pretrained.tasks.language import TESTED_ARCHITECTURES
from nlpdl.pretrained.tasks.masked import Masked
from nlpdl.pretrained.tasks.seq2seq import Seq2Seq
from nlpdl.pretrained.tuning import dropout as dropout_module
from nlpdl.pretrained.tuning import step as step_module
from nlpdl.pretrained.tuning import vocab_loss as loss_module
from nlpdl.pretrained.tuning.adapters import add_adapters, train_in_float32
from nlpdl.pretrained.tuning.dropout import attention_with_dropout, dropout
from nlpdl.pretrained.tuning.precision import computing_in
from nlpdl.pretrained.tuning.step import FAST_ARCHITECTURES, fast_step, first_position_only

ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert")
TWO_STACKS = ("bart", "marian", "mbart", "mt5", "t5")
SIZES = {"vocab_size": 30, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "initializer_range": 0.3}
DECODER = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
BART = {"decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.3}
BART |= {"decoder_attention_heads": 2, "decoder_start_token_id": 2}
T5 = {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 1}
OWN_SIZES = {
    **dict.fromkeys(ENCODERS, {"intermediate_size": 24, "type_vocab_size": 2}),
    **dict.fromkeys(("bart", "marian", "mbart"), BART),
    **dict.fromkeys(("t5", "mt5"), T5),
    "distilbert": {"hidden_dim": 24},
    "gpt2": {},
    "gemma2": DECODER | {"final_logit_softcapping": None},
    "mistral": DECODER | {"sliding_window": 3},
    "opt": {"ffn_dim": 8, "word_embed_proj_dim": 8},
}
NO_VALUE_DROPS = 1e-12  # A rate that takes the path with dropout


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(dropout_module, "_SCORES_AT_ONCE", 2 * 4 * 7 * 7)
    monkeypatch.setattr(loss_module, "_LOGITS_AT_ONCE", 5 * 30)
    monkeypatch.setattr(loss_module, "_LOGITS_IN_CACHE", 2 * 30)


def small(family, head, rate=NO_VALUE_DROPS, **options):
    config = tf.AutoConfig.for_model(family, **SIZES | OWN_SIZES.get(family, DECODER) | options)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, rate)
    torch.manual_seed(0)
    model = getattr(tf, f"AutoModelFor{head}").from_config(config).train()
    for name, values in model.state_dict().items():
        if name.endswith("bias"):
            values.normal_(std=0.3)
    return model


def batch(family, padding="right"):
    ids = torch.randint(3, 30, (5, 7), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([7] * 5 if padding == "none" else [7, 7, 5, 2, 6])
    mask = (torch.arange(7) < lengths[:, None]).long()
    mask = mask.flip(1) if padding == "left" else mask
    inputs = {"input_ids": ids.masked_fill(mask == 0, 1), "attention_mask": mask}
    if family in ENCODERS[:-1]:
        inputs["token_type_ids"] = (torch.arange(7) >= 3) * mask
    return inputs


def labels_of(inputs):
    "Some of the real tokens, but never a row's first."
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    return ids.masked_fill((mask.cumsum(1) * mask < 2) | (ids % 3 == 0), -100)


def shifted(labels):
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)


def with_gradients(model, loss):
    model.zero_grad()
    (3 * loss).backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4)


def vocab_loss(model, inputs, targets):
    "The loss in pieces, as the model's task computes it."
    kinds = {kind.head: kind for kind in (Causal, Masked, Seq2Seq)}
    task = kinds[language_head(model.config.model_type)].from_settings({})
    labels = {"labels": targets} if model.config.is_encoder_decoder else {}
    outputs = task.score_with_loss(model, inputs | labels, targets, with_logits=False)
    return outputs and outputs.loss


def language_head(family):
    return "MaskedLM" if family in ENCODERS else "Seq2SeqLM" if family in TWO_STACKS else "CausalLM"


@pytest.mark.parametrize("rate", [0.0, NO_VALUE_DROPS])
@pytest.mark.parametrize("family", FAST_ARCHITECTURES)
def test_a_classifier_has_the_stock_loss_and_gradients(family, rate):
    model, labels = small(family, "SequenceClassification", rate), torch.tensor([0, 1, 1, 0, 1])
    for padding in ("right", "none"):
        expected = with_gradients(model, model(**batch(family, padding), labels=labels).loss)
        with fast_step(model), first_position_only(model):
            output = model(**batch(family, padding), labels=labels, output_hidden_states=True)
        assert_same(with_gradients(model, output.loss), expected)
        assert output.hidden_states[-1].shape[1] == (1 if family in ENCODERS else 7)


@pytest.mark.parametrize("family", sorted(TESTED_ARCHITECTURES))
def test_a_language_model_has_the_stock_loss_and_gradients(family):
    model = small(family, head := language_head(family))
    for padding in ("right", "none", "left")[: 2 if family in TWO_STACKS else 3]:
        inputs = batch(family, padding)
        labels = labels_of(inputs)
        if family in TWO_STACKS:
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100).flip(0)
        expected = with_gradients(model, model(**inputs, labels=labels).loss)
        targets = shifted(labels) if head == "CausalLM" else labels
        with fast_step(model):
            loss = vocab_loss(model, inputs, targets)
        assert_same(with_gradients(model, loss), expected)
        with torch.no_grad():
            assert_same(vocab_loss(model, inputs, targets), expected["loss"])


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", 2),
        ("gpt2", 2),
        ("llama", peft.LoraConfig(r=2, lora_dropout=NO_VALUE_DROPS, use_rslora=True)),
        ("llama", peft.LoraConfig(r=2, use_dora=True)),
        ("llama", peft.PromptTuningConfig(num_virtual_tokens=3)),
        ("llama", peft.PrefixTuningConfig(num_virtual_tokens=3)),
    ],
)
def test_adapters_have_the_stock_loss_and_gradients(family, lora):
    model, inputs = add_adapters(small(family, "CausalLM"), lora, "CAUSAL_LM"), batch(family)
    for name, weight in model.train().named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    expected = with_gradients(model, model(**inputs, labels=labels_of(inputs)).loss)
    with fast_step(model):
        loss = vocab_loss(model, inputs, shifted(labels_of(inputs)))
    assert_same(with_gradients(model, loss), expected)


@pytest.mark.parametrize(
    ("family", "lora", "given", "dtype"),
    [
        ("bert", None, torch.float32, torch.bfloat16),
        ("gpt2", None, torch.float32, torch.bfloat16),
        ("qwen3", None, torch.float32, torch.bfloat16),
        ("llama", 2, torch.float32, torch.bfloat16),
        ("llama", 2, torch.bfloat16, torch.bfloat16),
        ("llama", 2, torch.bfloat16, None),
    ],
)
def test_gradients_in_16_bits_are_close_and_in_float32(family, lora, given, dtype):
    head, inputs = language_head(family), batch(family)
    model = small(family, head, 0.0 if lora else NO_VALUE_DROPS).to(given)
    model = add_adapters(model, lora, "CAUSAL_LM") if lora else model
    train_in_float32(model)
    exact, labels = copy.deepcopy(model).float(), labels_of(inputs)
    exact(**inputs, labels=labels).loss.backward()
    with computing_in(dtype, model.device), fast_step(model):
        loss = vocab_loss(model, inputs, shifted(labels) if head == "CausalLM" else labels)
    loss.backward()
    found, expected = (
        torch.cat([x.grad.flatten() for x in one.parameters() if x.requires_grad])
        for one in (model, exact)
    )
    assert found.dtype == torch.float32 and 1e-4 < (found - expected).norm() / expected.norm() < 0.1


def test_no_more_logits_exist_than_one_piece():
    model, inputs = small("llama", "CausalLM"), batch("llama")
    with torch.profiler.profile(record_shapes=True) as profile:
        vocab_loss(model, inputs, inputs["input_ids"]).backward()
    shapes = [torch.Size(x) for event in profile.events() for x in event.input_shapes if x]
    assert max(x.numel() for x in shapes if x[-1] == 30 and 16 not in x) == 5 * 30


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_memory_of_a_gradient_is_reused_only_when_it_is_free(family):
    model, inputs = small(family, "CausalLM"), batch(family)
    weight = model.get_input_embeddings().weight

    def gradient(targets):
        model.zero_grad()
        with fast_step(model):
            vocab_loss(model, inputs, targets).backward()
        return weight.grad

    row = gradient(inputs["input_ids"])[2:]
    before = row.clone()
    places = {gradient(labels_of(inputs)).data_ptr() for _ in range(6)}
    assert row.equal(before) and not weight.grad[2:].equal(before) and len(places) <= 2
    model.zero_grad()
    spare = weakref.ref(next(iter(step_module._SPARE_MEMORY[weight].values()))[0])
    model = weight = row = None
    gc.collect()
    assert spare() is None


def test_a_batch_without_targets_has_zero_gradients():
    model, inputs = small("gpt2", "CausalLM"), batch("gpt2")
    found = with_gradients(model, vocab_loss(model, inputs, torch.full((5, 7), -100)))
    assert not any(x.any() for x in found.values())


def test_other_losses_are_left_to_the_model():
    class Own(tf.LlamaForCausalLM):
        pass

    on_projection = peft.LoraConfig(r=2, target_modules=["lm_head"])
    for model in (
        Own(small("llama", "CausalLM").config),
        small("mixtral", "CausalLM"),
        small("gemma2", "CausalLM", final_logit_softcapping=3.0),
        add_adapters(small("llama", "CausalLM"), on_projection),
    ):
        assert vocab_loss(model, batch("llama"), labels_of(batch("llama"))) is None


@pytest.mark.parametrize("family", FAST_ARCHITECTURES)
def test_the_model_drops_out_without_torchs_dropout_and_is_left_as_it_was(family):
    model, inputs = small(family, "SequenceClassification", 0.1), batch(family)
    before = pickle.dumps(model)

    def logits(seed):
        torch.manual_seed(seed)
        with fast_step(model), first_position_only(model):
            return model(**inputs).logits

    with torch.profiler.profile() as profile:
        first = logits(0)
    assert not any("bernoulli" in event.name for event in profile.events())
    assert first.equal(logits(0)) and not first.equal(logits(1))
    with pytest.raises(KeyboardInterrupt), fast_step(model), first_position_only(model):
        raise KeyboardInterrupt
    assert pickle.dumps(model) == before


def test_a_model_that_recomputes_its_layers_takes_the_plain_path():
    model, labels = small("bert", "SequenceClassification", 0.1), torch.tensor([0, 1, 1, 0, 1])
    torch.manual_seed(0)
    expected = with_gradients(model, model(**batch("bert"), labels=labels).loss)
    model.activation_checkpointing_enable()
    torch.manual_seed(0)
    with fast_step(model), first_position_only(model):
        loss = model(**batch("bert"), labels=labels).loss
    assert_same(with_gradients(model, loss), expected)


def assert_share(events, share):
    assert binomtest(int(events.sum()), events.numel(), share).pvalue > 1e-4


def assert_dropout(first, second, rate):
    "`first` and `second` are ones after two calls."
    for values in (first, second):
        assert values.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
        assert_share(values == 0, rate)
    dropped = (first == 0).flatten()
    assert_share(dropped & (second == 0).flatten(), rate**2)
    for lag in (1, 2, 3, 4, 64, len(dropped) // 2):
        pairs = dropped[: len(dropped) // (2 * lag) * 2 * lag].view(-1, 2, lag)
        assert_share(pairs.all(1), rate**2)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_dropout_keeps_its_rate_scale_and_independence(rate):
    torch.manual_seed(0)
    ones = torch.ones(999, 201, requires_grad=True)
    first, second = dropout(ones, rate), dropout(ones, rate)
    assert first.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert_dropout(first.detach(), second.detach(), rate)
    assert torch.autograd.grad(first.sum(), ones)[0].equal(first)
    assert not dropout(ones, 1.0).any() and dropout(ones, 0.0).equal(ones)


def test_attention_drops_its_weights_independently():
    "Equal scores give equal weights, and the values of an identity matrix show them."
    torch.manual_seed(0)
    values = 64 * torch.eye(64).expand(16, 2, 64, 64)
    first, second = (attention_with_dropout(0 * values, values, values, None, 1, 0.1) for _ in "ab")
    assert_dropout(first, second, 0.1)
