"""Tiny made-up corpora, in each format's own layout."""

import json
from pathlib import Path

ONTOLOGY = {
    "informable": {
        "food": ["greek", "thai"],
        "pricerange": ["cheap"],
        "name": ["café rouge"],
        "area": ["north", "south"],
    },
    "requestable": ["addr", "area", "food", "phone", "pricerange", "postcode", "signature", "name"],
    "method": ["none", "byconstraints", "byname", "finished", "byalternatives"],
}


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")
    return path


def scored(*pairs):
    return [{"asr-hyp": text, "score": score} for text, score in pairs]


def act(name, *slots):
    return {"act": name, "slots": [list(pair) for pair in slots]}


def write_call(folder, labels=True):
    turns = [
        ([act("welcomemsg")], scored(("thai food", -0.5), ("", -1), ("thai café", -2))),
        ([act("inform", ("count", 7)), act("expl-conf", ("hastv", True))], scored((" ", 0))),
    ]
    log = [
        {"output": {"dialog-acts": acts}, "input": {"live": {"asr-hyps": heard}}}
        for acts, heard in turns
    ]
    write(folder / "log.json", {"session-id": folder.name, "turns": log})
    if labels:
        goals = [{"food": "thai"}, {"food": "thai", "area": "dontcare"}]
        rest = {"requested-slots": ["phone"], "method-label": "byconstraints"}
        turns = [{"goal-labels": goal, **rest} for goal in goals]
        write(folder / "label.json", {"session-id": folder.name, "turns": turns})


def write_dstc(root):
    "Two calls in the original layout. Returns the `.flist`, which names b before a."
    for name in "ab":
        write_call(root / "data" / "march" / name)
    flist = write(root / "scripts/config/ontology_dstc2.json", ONTOLOGY).with_name(
        "dstc2_dev.flist"
    )
    flist.write_text("march/b\nmarch/a\n")
    return flist


def statenet(lengths):
    "Dialog `i` has the label `i` for food in all its turns."
    return [
        {
            "session-id": f"call-{index}",
            "turns": [
                {
                    "user_input": scored(("thai food", 0.5), ("", 0.3), ("food café", 0.25)),
                    "machine_output": [act("request", ("slot", "food"))],
                    "labelIdx": [index, 2, 2, 2, 1, [0, 0, 0, 1.0, 0, 0, 0, 0]],
                }
                for _ in range(length)
            ],
        }
        for index, length in enumerate(lengths)
    ]


def woz():
    first = {
        "asr": [["A cheap café, please.", 1.0]],
        "system_transcript": "",
        "system_acts": [],
        "belief_state": [act("inform", ("price range", "cheap"))],
    }
    second = {
        "transcript": "Any. What's its number?",
        "system_transcript": "Which area?",
        "system_acts": ["area"],
        "belief_state": [
            act("request", ("slot", "phone")),
            act("inform", ("price range", "cheap")),
            act("inform", ("area", "dontcare")),
        ],
    }
    return [{"dialogue_idx": 7, "dialogue": [first, second]}]


def user(text, **services):
    frames = [
        {
            "service": service,
            "state": {"active_intent": "find" if values else "NONE", "slot_values": values},
        }
        for service, values in services.items()
    ]
    return {"speaker": "USER", "utterance": text, "frames": frames}


def multiwoz():
    turns = [
        user("A hotel near the café in the north.", hotel={"hotel-area": ["north"]}, taxi={}),
        {"speaker": "SYSTEM", "utterance": "Anything else?", "frames": []},
        user("A taxi at noon.", hotel={}, taxi={"taxi-leave-at": ["12:00", "noon"]}),
        {"speaker": "SYSTEM", "utterance": "Done.", "frames": []},
    ]
    return [{"dialogue_id": "trip", "turns": turns}]


CONVLAB_ONTOLOGY = {
    "domains": {
        "hotel": {
            "slots": {
                "area": {"is_categorical": True, "possible_values": ["north", "west"]},
                "name": {"is_categorical": False, "possible_values": ["ritz"]},
                "phone": {"is_categorical": False, "possible_values": []},
            }
        }
    },
    "state": {"hotel": {"area": "", "name": ""}},
}


def convlab():
    def said(text, area, name, *requested):
        acts = [{"intent": "request", "domain": "hotel", "slot": slot} for slot in requested]
        labels = {
            "state": {"hotel": {"area": area, "name": name}},
            "dialogue_acts": {"binary": acts},
        }
        return {"speaker": "user", "utterance": text, **labels}

    turns = [
        said("A hotel in the west.", "west", ""),
        {"speaker": "system", "utterance": "Found."},
        said("Its number?", "north|west", "café rouge", "phone"),
    ]
    return [
        {"dialogue_id": "a", "data_split": "train", "turns": turns},
        {"dialogue_id": "b", "data_split": "validation", "turns": [said("The Ritz.", "", "ritz")]},
    ]
