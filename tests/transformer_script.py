"""Train a tagger and a masked model in several processes, and save what each rank ends with."""

import os

import fastai.distributed  # noqa: F401 (it adds `distrib_ctx`)
import torch
from transformer_cases import make_learner

results = {}
for task in ("tags", "masked"):
    learn = make_learner(task)
    with learn.distrib_ctx():
        learn.fine_tune(1, 1e-3)
        found = {"record": list(learn.validate()), "preds": learn.get_preds()[0]}
        found["predicted"] = learn.predict("a [MASK] in Paris")
    results[task] = found | {"model": learn.model.state_dict()}
torch.save(results, f"rank{os.environ['RANK']}.pth")
