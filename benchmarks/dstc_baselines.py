"""The rules of DSTC2's two baseline trackers, which read the live system's own interpretations."""

import json
from collections import Counter, defaultdict
from pathlib import Path

States = list[dict[str, str]]  # For each turn of a call


def _informed(turn: dict) -> dict[str, Counter]:
    "For each slot, the probability that the user gave it each value in this turn."
    system = turn["output"]["dialog-acts"]
    asked = [act["slots"][0][1] for act in system if act["act"] == "request"]
    checked = [act["slots"][0] for act in system if act["act"] == "expl-conf"]
    informed: dict[str, Counter] = defaultdict(Counter)
    for hypothesis in turn["input"]["live"]["slu-hyps"]:
        values = {}
        for act in hypothesis["slu-hyp"]:
            pairs = {"inform": act["slots"][:1], "affirm": checked * (len(checked) == 1)}
            for slot, value in pairs.get(act["act"], ()):
                values.update(dict.fromkeys(asked[-1:] if slot == "this" else [slot], value))
        for slot, value in values.items():
            informed[slot][value] += hypothesis["score"]
    return informed


def _news(log: Path) -> list[dict[str, Counter]]:
    return list(map(_informed, json.loads(log.read_text(encoding="utf-8"))["turns"]))


def one_best(log: Path) -> States:
    "Each slot keeps the value that was ever the surest, if that is more likely than not."
    surest: dict[str, tuple[str, float]] = {}
    states = []
    for turn in _news(log):
        for slot, news in turn.items():
            for value, score in news.items():
                if score >= surest.get(slot, ("", 0))[1]:
                    surest[slot] = value, min(score, 1)
        states.append({slot: value for slot, (value, score) in surest.items() if score >= 0.5})
    return states


def focus(log: Path) -> States:
    "Each turn's evidence displaces as much earlier belief as it is sure."
    beliefs: dict[str, Counter] = defaultdict(Counter)
    states = []
    for turn in _news(log):
        for slot, news in turn.items():
            # The challenge's script updates a slot twice if it has a belief already.
            for _ in range(1 + (slot in beliefs)):
                kept = {value: p * max(1 - news.total(), 0) for value, p in beliefs[slot].items()}
                beliefs[slot] = Counter(kept) + news
        best = {slot: belief.most_common(1)[0] for slot, belief in beliefs.items() if belief}
        states.append({s: value for s, (value, p) in best.items() if p >= 1 - beliefs[s].total()})
    return states


def logs_of(flist: Path) -> list[Path]:
    "The log of each call in a `.flist` of the original layout."
    calls = flist.read_text(encoding="utf-8").split()
    return [flist.parents[2] / "data" / call / "log.json" for call in calls]
