"""Adapters train what they must, and a saved model is the trained one."""

import io

import peft
import pytest
import torch
import transformers as tf

from nlpdl.pretrained.tuning.adapters import add_adapters, open_model, save_model, train_in_float32

IDS = torch.tensor([[5, 6, 7, 8, 2], [9, 4, 3, 7, 2]])
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
OWN_SIZES = {
    "t5": {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "bart": {"decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    | {"decoder_attention_heads": 2},
    "distilbert": {"hidden_dim": 16},
    "gpt2": {"bos_token_id": 2, "eos_token_id": 2},
}
TASK_TYPES = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "MaskedLM": None,
}


def auto(head):
    return getattr(tf, f"AutoModelFor{head}")


def small(family, head, **options):
    torch.manual_seed(0)
    own = SIZES | {"pad_token_id": 0} | OWN_SIZES.get(family, {"intermediate_size": 16})
    return auto(head).from_config(tf.AutoConfig.for_model(family, **own | options)).eval()


def disturb(model, size=0.1):
    "Stands in for training."
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    return model.eval()


def scores(model, head=None):
    more = {"decoder_input_ids": IDS} if head == "Seq2SeqLM" else {}
    return model(input_ids=IDS, attention_mask=torch.ones_like(IDS), **more)[0]


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("bert", "SequenceClassification"),
        ("bert", "MaskedLM"),
        ("bert", "QuestionAnswering"),
        ("distilbert", "SequenceClassification"),
        ("roberta", "SequenceClassification"),
        ("roberta", "TokenClassification"),
        ("bart", "SequenceClassification"),
        ("gpt2", "CausalLM"),
        ("t5", "Seq2SeqLM"),
    ],
)
def test_a_saved_model_is_the_trained_one_with_its_new_head(family, head, merge, tmp_path):
    source = "Seq2SeqLM" if family in ("bart", "t5") else "CausalLM" if family == "gpt2" else None
    base = small(family, source or "TokenClassification", num_labels=3)
    base.save_pretrained(tmp_path / "base")
    outputs = {"num_labels": 2 if head == "QuestionAnswering" else 4}
    model = open_model(auto(head), tmp_path / "base", ignore_mismatched_sizes=True, **outputs)
    model = disturb(add_adapters(model, 2, TASK_TYPES[head]))
    expected = scores(model, head)
    save_model(model, tmp_path / "saved", merge)
    again = open_model(auto(head), tmp_path / "saved", dtype=torch.float32).eval()
    torch.testing.assert_close(scores(again, head), expected, atol=1e-4, rtol=1e-4)
    assert scores(model, head).equal(expected)
    if merge:
        assert again.config.tie_word_embeddings == base.config.tie_word_embeddings
    else:
        assert again.get_nb_trainable_parameters() == model.get_nb_trainable_parameters()
        assert not again.get_input_embeddings().weight.requires_grad


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("llama", "CausalLM", {"target_modules": ["lm_head"]}),
        ("llama", "CausalLM", {"target_modules": ["embed_tokens"]}),
        ("llama", "CausalLM", {"modules_to_save": ["lm_head"]}),
        ("bert", "MaskedLM", {"target_modules": ["decoder"]}),
        ("bart", "Seq2SeqLM", {"target_modules": ["lm_head"]}),
        ("t5", "Seq2SeqLM", {"target_modules": ["lm_head"]}),
    ],
)
def test_an_adapter_changes_only_its_own_use_of_a_tied_matrix(family, head, options, tmp_path):
    base = small(family, head, tie_word_embeddings=True)
    model = disturb(add_adapters(base, peft.LoraConfig(r=2, **options), TASK_TYPES[head]))
    save_model(model, tmp_path)
    saved = auto(head).from_pretrained(tmp_path)
    torch.testing.assert_close(scores(saved, head), scores(model, head), atol=1e-4, rtol=1e-4)


def test_small_adapters_survive_merging_into_16_bits(tmp_path):
    base = small("llama", "CausalLM").bfloat16()
    start = base.model.layers[0].mlp.up_proj.weight.float()
    save_model(disturb(add_adapters(base, 2, "CAUSAL_LM"), 1e-5), tmp_path)
    saved = auto("CausalLM").from_pretrained(tmp_path).model.layers[0].mlp.up_proj.weight
    assert (saved != start).all() and base.model.norm.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("lora", [None, 2, peft.LoraConfig(modules_to_save=["embed_tokens"])])
def test_weights_that_train_are_in_float32(lora):
    model = small("llama", "SequenceClassification").bfloat16()
    expected = scores(model).float()
    model = add_adapters(model, lora, "SEQ_CLS") if lora else model
    train_in_float32(model)
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for weight in model.parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
    torch.testing.assert_close(scores(model).float(), expected, atol=0.01, rtol=0)


def test_a_learned_prompt_is_saved_as_an_adapter_and_trains_on(tmp_path):
    small("llama", "CausalLM").save_pretrained(tmp_path / "base")
    base = open_model(auto("CausalLM"), tmp_path / "base")
    base.generation_config.eos_token_id = [2, 7]
    model = disturb(add_adapters(base, peft.PromptTuningConfig(num_virtual_tokens=2), "CAUSAL_LM"))
    save_model(model, tmp_path / "saved")
    again = open_model(auto("CausalLM"), tmp_path / "saved")
    assert scores(again).equal(scores(model)) and again.generation_config.eos_token_id == [2, 7]
    scores(again).sum().backward()
    assert [x.shape for x in again.parameters() if x.grad is not None] == [(2, 16)]


def test_a_folder_that_peft_saved_opens_by_its_name(tmp_path):
    small("llama", "CausalLM").save_pretrained(tmp_path / "base")
    base = auto("CausalLM").from_pretrained(tmp_path / "base")
    model = disturb(peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")))
    model.save_pretrained(tmp_path / "saved")
    again = open_model(auto("CausalLM"), tmp_path / "saved")
    assert scores(again).equal(scores(model))
    assert again.get_nb_trainable_parameters() == model.get_nb_trainable_parameters()


def test_bad_adapters_are_refused_in_words(tmp_path):
    for lora in (0, "8", True):
        with pytest.raises((TypeError, ValueError), match="lora"):
            add_adapters(small("llama", "CausalLM"), lora)
    model = add_adapters(small("llama", "CausalLM"), 2, "CAUSAL_LM")
    with pytest.raises(ValueError, match="already has adapters"):
        add_adapters(model, 2)
    save_model(model, tmp_path, merge=False)
    with pytest.raises(ValueError, match="don't name their base model"):
        open_model(auto("CausalLM"), tmp_path)


def test_adapters_of_a_model_that_lacks_the_head_get_a_short_error(tmp_path):
    small("llama", "CausalLM").save_pretrained(tmp_path / "base")
    base = open_model(auto("CausalLM"), tmp_path / "base")
    save_model(add_adapters(base, 2, "CAUSAL_LM"), tmp_path / "saved", merge=False)
    with pytest.raises(ValueError, match="no AutoModelForMaskedLM for the architecture 'llama'"):
        open_model(auto("MaskedLM"), tmp_path / "saved")
