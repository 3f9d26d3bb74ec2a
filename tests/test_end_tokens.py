"""Where documents end, in language models' data and in generated text."""

import fastai.text.all as stock
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from ulmfit_tools import items_of, tiny_lm

from nlpdl import LanguageModelType, TextBlock, TextDataLoaders, TokenCorpus, generate

SENTENCE = "the quick fox met alice"
FRAME = pd.DataFrame({"text": [SENTENCE] * 200})
STYLES = {  # The special tokens, and how they frame a text
    "gpt2": (["<|endoftext|>"], "$A"),
    "t5": (["<unk>", "<pad>", "</s>"], "$A </s>"),
    "bert": (["[UNK]", "[PAD]", "[CLS]", "[SEP]"], "[CLS] $A [SEP]"),
}


def tokenizer(style):
    special, template = STYLES[style]
    ids = {token: index for index, token in enumerate([*SENTENCE.split(), *special])}
    tok = Tokenizer(models.WordLevel(ids, special[0]))
    tok.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    marks = [(token, ids[token]) for token in special]
    tok.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    return tok


def loaders(tok, frame=FRAME, **options):
    return TextDataLoaders.from_df(frame, is_lm=True, tok_tfm=tok, bs=8, seq_len=12, **options)


def trained(dls):
    learn = tiny_lm(dls, drop_mult=0.1)
    with learn.no_logging():
        learn.fit(6, 0.05)
    return learn


@pytest.mark.parametrize(
    "style, options, ids",
    [
        ("gpt2", {}, [0, 1, 2, 3, 4, 5]),
        ("gpt2", {"eos": False}, [0, 1, 2, 3, 4]),
        ("t5", {}, [0, 1, 2, 3, 4, 7]),
        ("bert", {}, [7, 0, 1, 2, 3, 4, 8]),
    ],
)
def test_an_end_token_is_added_only_where_nothing_marks_a_text(style, options, ids):
    dls = loaders(tokenizer(style), **options)
    assert items_of(dls.train_ds)[0] == (ids,) == items_of(dls.test_dl([SENTENCE]).dataset)[0]
    block = stock.DataBlock(TextBlock(tokenizer(style), is_lm=True, **options))
    whole = block.datasets([SENTENCE] * 5)
    assert items_of(whole)[0] == (ids,) == items_of(whole.train)[0]
    assert whole.vocab == whole.train.vocab == dls.vocab


def test_a_classifier_gets_no_end_token_and_asks_what_to_pad_with():
    frame, tok = FRAME.assign(label="a"), tokenizer("gpt2")
    for vocab in None, loaders(tok).vocab:
        with pytest.raises(ValueError, match="pad_idx="):
            TextDataLoaders.from_df(frame, tok_tfm=tok, text_vocab=vocab)
    dls = TextDataLoaders.from_df(frame, tok_tfm=tok, pad_idx=5)
    assert items_of(dls.train_ds)[0][0] == [0, 1, 2, 3, 4]


def test_corpora_need_their_end_tokens_and_new_texts_get_them():
    bare, ended = (TokenCorpus.from_texts(FRAME, tokenizer("gpt2"), eos=e) for e in (False, True))
    with pytest.raises(ValueError, match="eos=True"):
        TextDataLoaders.from_corpus(bare, bare)
    assert len(TextDataLoaders.from_corpus(bare, bare, eos=False).train_ds) == len(bare)
    new = TextDataLoaders.from_corpus(ended, ended).test_dl(["the fox"])
    assert items_of(new.dataset) == [([0, 2, 5],)] and new.items[0].tolist() == [0, 2]


@pytest.mark.parametrize("style", STYLES)
def test_generation_goes_on_from_the_prompt_and_stops_at_the_end(style, tmp_path):
    learn = trained(loaders(tokenizer(style), path=tmp_path))
    learn.export()
    with pytest.warns(UserWarning, match="pickle"):
        learn = stock.load_learner(tmp_path / "export.pkl")
    assert generate(learn, "the quick", 20, min_p=0.5) == SENTENCE
    if style == "gpt2":
        assert generate(learn, "", 20, min_p=0.5) == SENTENCE
        assert learn.predict("the quick", 1, False, min_p=0.5, no_bar=True) == "the quick fox"


def test_backward_generation_stops_at_the_start():
    learn = trained(loaders(tokenizer("bert"), lm_type=LanguageModelType.BwdLM))
    assert generate(learn, "met alice", 20, min_p=0.5) == SENTENCE


def test_sentencepiece_is_decoded(tmp_path):
    tok = stock.SentencePieceTokenizer(vocab_sz=40, cache_dir=tmp_path)
    learn = tiny_lm(loaders(tok, pd.DataFrame({"text": ["The quick fox met ALICE"] * 200})))
    assert len(learn.dls.tokenizer("Metal fox")) > 4
    assert generate(learn, "Metal fox", 0) == "Metal fox"
    assert "▁" not in generate(learn, "The", 30)
