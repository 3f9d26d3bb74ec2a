"""How well a tracker's confidence in its values matches their accuracy."""

import numpy as np
import pandas as pd

import nlpdl
from nlpdl.dialog.states import TrackedState


def calibration_bins(dialogs: nlpdl.Dialogs, tracked: list[list[TrackedState]]) -> pd.DataFrame:
    "For each tenth of the confidence's range: its mean, the share of right values and their count."
    rows = [
        (state.confidence[slot], value.casefold() in map(str.casefold, turn.accepted(slot)))
        for dialog, states in zip(dialogs, tracked, strict=True)
        for turn, state in zip(dialog.turns, states, strict=True)
        for slot, value in state.items()
    ]
    values = pd.DataFrame(rows, columns=["confidence", "right"])
    by_tenth = values.groupby((values.confidence * 10).astype(int).clip(upper=9))
    return by_tenth.mean().assign(n=by_tenth.size())


def calibration_error(bins: pd.DataFrame) -> float:
    "The expected calibration error: the mean gap between confidence and accuracy."
    return float(np.average((bins.confidence - bins.right).abs(), weights=bins.n))
