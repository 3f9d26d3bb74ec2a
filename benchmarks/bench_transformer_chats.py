"""Fine-tuning a chat model

DistilGPT-2 trains for one epoch at a learning rate of 2e-4 on 96 chats from Schema-Guided dialogs,
in a template that names each speaker. The perplexity is that of the assistant's turns in 24 other
dialogs.
"""

from collections.abc import Iterator

import transformers as tf

import nlpdl
from benchmarks.harness import Result
from benchmarks.transformer_recipes import GPT2, SPEAKERS, fit_learner, sgd_chats

N_TRAIN, N_VALID = 96, 24


def run() -> Iterator[Result]:
    tf.set_seed(0)
    tok = tf.AutoTokenizer.from_pretrained(GPT2, chat_template=SPEAKERS)
    train, valid = (chats := sgd_chats())[:N_TRAIN], chats[N_TRAIN : N_TRAIN + N_VALID]
    dls = nlpdl.TransformerDataLoaders.for_chats(train, tok, valid=valid, max_tokens=768, seed=0)
    with (untrained := nlpdl.transformer_learner(dls)).no_bar():
        before = untrained.validate()[-1]
    learn = fit_learner(dls, untrained.model.transformer, 1, 2e-4)
    yield Result("Schema-Guided", learn.final_record[-1], "perplexity", "before", before)
    prompts = [chat[:-1] for chat in valid.messages[:3]]
    for prompt, reply in zip(prompts, learn.generate(prompts, max_new_tokens=32), strict=True):
        print(f"user: {prompt[-1]['content']}\nassistant:{reply}")
