"""Advice needs its evidence, and a report fits a screen."""

import pytest

from lastgood.records.codec import from_json
from lastgood.records.incidents import Incident
from lastgood_daemon.report import text
from lastgood_daemon.report.advice import advise


def incident_of(evidence):
    return from_json(Incident, {"id": "ID", "origin": "data", **evidence}, "the incident")


def labels(*values, size=10, **more):
    failure = {"op": "nll_loss", "family": "class_target", "values": list(values), "size": size, "ignore": -100}
    return {"failure": {**failure, "argument": "target", "count": 1, "total": 4, "allowed": "[0, 10)"}, **more}


def surveyed(values):
    return {"survey": {"values": list(values), "is_whole": True, "dataset": "D"}}


def classes(own, other):
    return {"class_lists": [{"failing": True, "classes": own, "root": "val"}, {"failing": False, "classes": other}]}


def table(value, **more):
    return {
        "failure": {"op": "embedding", "family": "index_range", "values": [value], "size": 64, "module": "M.e", **more}
    }


def bce(value, argument="input"):
    return {
        "failure": {
            "op": "binary_cross_entropy",
            "family": "probability_range",
            "values": [value],
            "argument": argument,
        }
    }


def first(**found):
    return {"first_non_finite": {"phase": "forward", "file": "a/train.py", "line": 3, **found}}


@pytest.mark.parametrize(
    ("evidence", "said"),
    [
        (
            labels(2, size=2, evidence=classes([".cache", "a", "b"], ["a", "b"])),
            "Remove the class folder .cache in val",
        ),
        (
            labels(2, size=2, evidence=classes(["a", "b", "c"], ["a", "b"])),
            "The dataset in val has 3 classes, and the model predicts 2. The other split lacks c.",
        ),
        (first(op="addcdiv_", phase="optimizer", dtype="float16", value="inf", cause="zero_divisor"), "Raise eps"),
        (labels(10, evidence=surveyed(range(1, 11))), "run from 1 to 10. Subtract 1"),
        (labels(255, evidence=surveyed([*range(10), 255])), "pass ignore_index=255 (it is -100 now)"),
        (labels(-1), "pass ignore_index=-1"),
        (labels(128, 255, made_by={"interpolation": "bilinear", "transform": "Resize"}), "nearest-neighbour"),
        (labels(16, 17, size=3, evidence=surveyed([0, 16, 17])), "are 0, 16-17, and the head has 3 outputs"),
        (table(64, is_from_batch=True), "M.e has 64 rows, and id 64 needs 65"),
        (table(64), "the script computes the index 64. If that is a position"),
        (table(70, counts_up=True), "M.e has 64 positions, and the input needs 71"),
        (bce("nan"), "Fix the first NaN"),
        (bce(1.5), "binary_cross_entropy_with_logits"),
        (bce(255, "target"), "The targets must lie in [0, 1]"),
        (first(op="addmm", dtype="float16", value="inf", cause="overflow"), "addmm at train.py:3 overflows float16"),
        ({**labels(255), "origin": "hardware", "host": "n7"}, "Drain n7"),
    ],
)
def test_each_cause_gets_its_own_advice_and_no_other(evidence, said):
    (advice,) = advise(incident_of(evidence))
    assert said in advice


@pytest.mark.parametrize(
    "evidence",
    [
        labels(10, evidence=surveyed(range(11))),  # 0 is in use, so the labels do not start at 1
        labels(77),
        labels(128, made_by={"interpolation": "nearest"}),
        labels(5, size=2, evidence=classes(["a", "b"], ["a", "b"])),
        table(-1),
        first(op="exp", dtype="float32", value="inf"),
        first(op="nll_loss_forward", dtype="float32", value="nan"),
        first(op="addcdiv_", dtype="float16", value="inf"),
        first(op="log", dtype="float16", value="inf"),
        first(op="pow", dtype="float32", value="inf", inputs=[[-1e30, 1]]),
        {},
    ],
)
def test_there_is_no_advice_without_evidence(evidence):
    assert advise(incident_of(evidence)) == []


def test_a_long_report_fits_a_screen_and_keeps_text_as_text():
    sample = {"index": 4, "row": 2, "field": "batch[0]", "dataset": "D", "name": "\x1b[2Jx.png\n"}
    incident = {
        **labels(10),
        **{"rank": 3, "family": "class_target", "verdict": "reproduced", "epoch": 56, "step": 9, "origin": "data"},
        **{"origin_reason": "why", "samples": [sample] * 200, "victims": [0, 1, 2, 4, 5, 6, 7]},
        "replay": {"seconds": 19, "device": "cuda", "notes": [f"note {number} " * 30 for number in range(30)]},
    }
    lines = text.render(incident_of(incident), [("next", "lastgood replay ID --pdb")], 80, 24).splitlines()
    assert lines[0] == "lastgood: rank 3 failed in epoch 56, step 9. Reproduced on one GPU."
    assert lines[-2:] == ["  victims   ranks 0-2, 4-7", "  next      lastgood replay ID --pdb"]
    assert len(lines) < 24 and all(len(line) <= 80 and line.isprintable() for line in lines)


def test_the_only_time_in_a_report_is_the_whole_time():
    replay = {"seconds": 47, "total_seconds": 313, "trials": 9}
    incident = incident_of({**labels(10), "rank": 0, "verdict": "reproduced", "replay": replay})
    assert text.headline(incident) == "rank 0 failed. Reproduced on the CPU."
    assert list(text.rows(incident))[-1] == ("took", "313 s to reproduce and diagnose")


@pytest.mark.parametrize(("fetching", "command"), [(None, "pull ID"), ({"worker": 0}, "replay ID --diagnose")])
def test_a_replay_is_suggested_for_a_hang_only_if_it_is_the_loaders(fetching, command):
    hang = {"verdict": "not_replayed", "positions": [{"rank": 0, "step": 3, "fetching": fetching}]}
    incident = incident_of({**hang, "batch": {"kind": "loader", "source": "Files"}})
    assert text.next_step(incident, None) == ("next", f"lastgood {command}")
