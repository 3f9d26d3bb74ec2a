"""On many architectures, the loss, the gradients and the frozen groups are the model's own."""

import re
from copy import deepcopy

import pytest
import torch
import transformers as tf
from fastai.callback.core import Callback
from fastai.optimizer import SGD
from transformer_cases import make_dls, make_table, make_tokenizer, quiet_learner

from nlpdl.pretrained.tasks.language import TESTED_ARCHITECTURES

TABLE = make_table(6)
ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
ENCODER |= {"num_hidden_layers": 2, "initializer_range": 0.3}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
STACKS = {"d_model": 16, "init_std": 0.3, "max_position_embeddings": 64}
STACKS |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 1}
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
SIZES = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet", "gpt_neox"], ENCODER),
    **dict.fromkeys(["llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3"], DECODER),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "granite"], DECODER),
    **dict.fromkeys(["bart", "mbart", "marian", "m2m_100", "pegasus"], STACKS),
    **dict.fromkeys(["t5", "mt5"], T5),
    "distilbert": {"dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 2},
    "electra": ENCODER | {"embedding_size": 8},
    "deberta-v2": ENCODER
    | {"relative_attention": True, "norm_rel_ebd": "layer_norm", "pos_att_type": ["c2p"]}
    | {"position_biased_input": False, "pooler_hidden_size": 16, "max_position_embeddings": 8},
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 2, "initializer_range": 0.3},
    "opt": ENCODER | {"ffn_dim": 32, "word_embed_proj_dim": 8},
    "mixtral": DECODER | EXPERTS,
    "switch_transformers": T5
    | {"num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    | {"router_jitter_noise": 0.0},
}
CASES = {
    ("causal", "CausalLM"): "gpt2 gpt_neox opt llama mistral olmo2 phi3 qwen2 qwen3 gemma gemma2 "
    "gemma3_text granite mixtral",
    ("masked", "MaskedLM"): "bert distilbert roberta xlm-roberta electra mpnet",
    ("seq2seq", "Seq2SeqLM"): "t5 mt5 bart mbart marian m2m_100 pegasus switch_transformers",
    ("classes", "SequenceClassification"): "bert xlm-roberta distilbert electra deberta-v2 mpnet "
    "opt bart qwen3",
    ("tags", "TokenClassification"): "bert xlm-roberta deberta-v2",
}
ALL_CASES = [(*case, kind) for case, kinds in CASES.items() for kind in kinds.split()]


def make_model(kind, head, **options):
    "Two layers, with no dropout."
    tok = make_tokenizer("roberta")
    ids = {f"{role}_token_id": getattr(tok, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    config = tf.AutoConfig.for_model(kind, vocab_size=len(tok), **ids | SIZES[kind] | options)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    if kind == "marian":
        config.decoder_start_token_id, config.decoder_vocab_size = tok.pad_token_id, len(tok)
    return getattr(tf, f"AutoModelFor{head}").from_config(config)


class KeepGradients(Callback):
    "Notes the first batch of training, with its loss and its gradients."

    def before_step(self):
        self.batch, self.first_loss = (*self.xb, *self.yb), self.loss.item()
        weights = self.model.transformer.named_parameters()
        self.gradients = {name: x.grad.clone() for name, x in weights if x.grad is not None}


def first_step(task, model):
    learn = quiet_learner(make_dls(task, "roberta", TABLE, bs=6), model, opt_func=SGD)
    learn.fit(1, 0.0, cbs=(kept := KeepGradients()))
    return learn, kept


def check_gradients(kept, twin, loss):
    assert kept.first_loss == pytest.approx(loss.item(), rel=1e-4)
    loss.backward()
    for name, weight in twin.named_parameters():
        expected = torch.zeros_like(weight) if weight.grad is None else weight.grad
        found = kept.gradients.get(name, torch.zeros_like(weight))
        torch.testing.assert_close(found.to_dense(), expected, rtol=1e-3, atol=1e-4, msg=name)


def expected_group(name, kind, n_stacks):
    "A weight's group, as its name tells it."
    if found := re.search(r"\.(?:layers?|h|block)\.(\d)\.", name):
        return 1 + (".decoder." in f".{name}" if n_stacks == 2 else int(found[1]))
    if re.search(
        r"lm_head\.(decoder\.)?(weight|bias)|predictions\.bias|vocab_projector|embed_out", name
    ):
        return 0
    if re.search(r"embed|wte|wpe|shared|project_in|encoder\.(LayerNorm|relative_att)", name):
        return 0
    return 1 if n_stacks == 2 and "encoder." in name else 3


@pytest.mark.parametrize(("task", "head", "kind"), ALL_CASES)
def test_loss_gradients_and_groups_are_the_models_own(task, head, kind):
    model = make_model(kind, head, num_labels=3 if task == "classes" else 2)
    twin = deepcopy(model).train()
    learn, kept = first_step(task, model)
    inputs, labels = kept.batch
    if task == "causal":
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    check_gradients(kept, twin, twin(**inputs | {"labels": labels}).loss)

    n_stacks = 1 + model.config.is_encoder_decoder
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    expected = {name: expected_group(name, kind, n_stacks) for name in trained}
    numbers = sorted(set(expected.values()))
    found = {x: numbers[n] for n, group in enumerate(learn.model.groups) for x in group}
    assert {name: found[weight] for name, weight in trained.items()} == expected
    learn.freeze()
    thawed = {name for name, weight in trained.items() if weight.requires_grad}
    assert thawed == {name for name, group in expected.items() if group == numbers[-1]}


def test_every_architecture_with_a_shortcut_is_compared():
    compared = {kind for task, _, kind in ALL_CASES if task in ("causal", "masked", "seq2seq")}
    assert compared > TESTED_ARCHITECTURES


def test_a_decoder_that_expects_shifted_labels_learns_the_next_token():
    model = make_model("pegasus", "CausalLM")
    twin = deepcopy(model).train()
    _, kept = first_step("causal", model)
    inputs, next_ids = kept.batch
    check_gradients(kept, twin, twin(**inputs, labels=next_ids).loss)


def test_norms_and_biases_are_spared_weight_decay():
    def shrunk(**options):
        model = make_model("llama", "CausalLM", attention_bias=True)
        torch.nn.init.ones_(model.model.layers[0].self_attn.q_proj.bias)
        before = deepcopy(model.state_dict())
        learn = quiet_learner(make_dls("causal", "roberta", TABLE, bs=6), model, **options)
        learn.fit(1, 1e-6, wd=5e5)
        names = ["model.norm.weight", "model.layers.0.self_attn.q_proj.bias", "lm_head.weight"]
        after = model.state_dict()
        return [round((after[name].norm() / before[name].norm()).item(), 2) for name in names]

    assert shrunk() == [1, 1, 0.5]
    assert shrunk(wd_bn_bias=True) == [0.5, 0.5, 0.5]


def test_mbart_generates_from_the_token_that_training_starts_with():
    model = make_model("mbart", "Seq2SeqLM", decoder_start_token_id=0)
    learn, kept = first_step("seq2seq", model)
    starts = []
    note = [lambda ids, scores: starts.append(ids[0].tolist()) or scores]
    learn.generate("a cat", max_new_tokens=1, logits_processor=note)
    assert starts == [model.prepare_decoder_input_ids_from_labels(kept.batch[1])[0, :1].tolist()]
    assert starts != [[0]]


def test_a_model_that_reads_ahead_is_refused_as_causal():
    xlnet = tf.XLNetConfig(vocab_size=400, d_model=16, n_head=2, d_inner=32, n_layer=2)
    for model in (tf.XLNetLMHeadModel(xlnet), make_model("roberta", "CausalLM")):
        with pytest.raises(ValueError, match="both directions"):
            quiet_learner(make_dls("causal", "roberta"), model)
    quiet_learner(make_dls("causal", "roberta"), make_model("roberta", "CausalLM", is_decoder=True))


def test_a_special_token_without_an_embedding_is_refused_only_where_it_occurs():
    tok = make_tokenizer("roberta", extra_special_tokens=["<spare>"])
    learn = quiet_learner(make_dls("seq2seq", tok=tok), make_model("bart", "Seq2SeqLM"))
    assert learn.validate()[0] > 0
    with pytest.raises(ValueError, match="'<spare>', for which the model has no embedding"):
        learn.predict("a <spare>")


def test_a_classifier_finds_its_padding_id_in_its_text_config():
    tok = make_tokenizer("llama")
    vision = ENCODER | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    text = DECODER | {"vocab_size": len(tok), "pad_token_id": 4}
    config = tf.Gemma3Config(text_config=text, vision_config=vision, num_labels=3)
    model = tf.AutoModelForSequenceClassification.from_config(config).eval()
    torch.nn.init.normal_(model.score.weight)
    alone = [model(**tok(text, return_tensors="pt")).logits.softmax(-1) for text in TABLE.text]
    learn = quiet_learner(make_dls("classes", "llama", TABLE), model)
    torch.testing.assert_close(learn.get_preds()[0], torch.cat(alone), rtol=0, atol=1e-4)
