"""A token budget beside packing

A Llama of MiniLM-L6's size runs forward and backward on batches of up to 2,048 tokens, padding
included. They are drawn at random from an epoch of WikiText-2's validation lines. Packed rows get
`packed_attention_mask`. The loaders take turns for six batches each, and the rate counts target
tokens in a second of CPU time, on one thread.
"""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import transformers as tf

import nlpdl
from benchmarks.harness import Result, require_equal
from benchmarks.transformer_recipes import SMOLLM, small_llama, wikitext_lines

N_CELLS, WIDTHS, N_BATCHES = 2048, (512, 2048), 6


def step(model: Any, batch: tuple) -> tuple[int, float]:
    "The targets in a batch of either kind, and the seconds that its gradient took."
    start, (inputs, *positions, targets) = time.process_time(), batch
    if positions:
        mask = nlpdl.packed_attention_mask(*positions, dtype=model.dtype)
        ids = inputs.as_subclass(torch.Tensor)
        inputs = {"input_ids": ids, "position_ids": positions[0], "attention_mask": mask}
    counted = (targets := targets.as_subclass(torch.Tensor)) >= 0
    hidden = model.model(**inputs, use_cache=False).last_hidden_state[counted]
    torch.nn.functional.cross_entropy(model.lm_head(hidden), targets[counted]).backward()
    model.zero_grad()
    return len(hidden), time.process_time() - start


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    tok, options = tf.AutoTokenizer.from_pretrained(SMOLLM), {"seed": 0, "device": "cpu"}
    budget = nlpdl.TransformerDataLoaders.for_lm(
        wikitext_lines(), tok, valid=0, max_tokens=N_CELLS, **options
    ).train
    packed = [
        nlpdl.PackedLoader(
            budget.dataset.texts.corpus, N_CELLS // width, width, shuffle=True, **options
        )
        for width in WIDTHS
    ]
    n_targets = {sum(int((batch[-1] >= 0).sum()) for batch in dl) for dl in (budget, *packed)}
    require_equal(len(n_targets), 1, "the targets of an epoch")
    yield Result("Token budget, padding", 100 * budget.padding_share, "%")
    model, turns = small_llama(tok), zip(budget, *packed, strict=False)
    step(model, next(turns)[0])  # A budget's costliest batch comes first, and serves to warm up.
    costs = [[step(model, batch) for batch in turn] for turn in islice(turns, N_BATCHES)]
    own, *rates = (count / seconds for count, seconds in torch.tensor(costs).sum(0).tolist())
    for width, rate in zip(WIDTHS, rates, strict=True):
        yield Result("Token budget", own, "tokens/s", f"packed rows of {width:,}", rate)
