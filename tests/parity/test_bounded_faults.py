"""The scenarios of a bounded cache find faults that the others pass, in the check and in its replay."""

import functools

import numpy as np
import pytest
from faults import rewrite
from helpers import assert_all_passed, copy_of

import exportkit
from exportkit.contract.guards import ASSERTION
from exportkit.parity import scenarios
from exportkit.pipeline import check
from models.tiny import tiny_model

LENGTH, WINDOW = 32, 24
OPTIONS = {"window": {"cache": "window"}, "static": {"cache": "static", "max_length": LENGTH}}
ORDINARY = ["empty-past", "decode", "left-pad-row1", "second-turn-padded", "reorder"]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """(model, folder, report). Its window's buffer has 30 slots, which no ordinary scenario fills."""

    @functools.cache
    def make(kind):
        model = tiny_model("mistral", num_hidden_layers=1, sliding_window=WINDOW)
        exported = exportkit.export(model, tmp_path_factory.mktemp(kind) / "out", target="portable", **OPTIONS[kind])
        return model, exported.path, exported.report

    return make


def junk_times_zero(s):
    """The unused slots are weighted with 0, where they must not be read at all."""
    state, node = "past_key_values.0.value", s.nodes("Softmax")[0]
    node.input[0] = s.add("Add", node.input[0], s.add("Mul", s.add("ReduceSum", state), s.constant(0, np.float32)))


def junk_in_a_static_cache(s):
    """The values are not cleared, so a weight of 0 meets a NaN."""
    s.nodes("ScatterElements")[1].input[0] = "past_key_values.0.value"


def newest_dropped(s):
    """An overflowing buffer keeps its oldest entries."""
    (kept,) = (node for node in s.nodes("Gather") if "present.0.value" in node.output)
    (places,) = (node for node in s.nodes("Min") if kept.input[1] in node.output)
    kept.input[1] = s.add("Min", s.constant(range(30), np.int64), places.input[1])


def last_slot_unwritten(s):
    for node in s.nodes("ScatterElements"):
        s.change_input(node, 1, "Min", LENGTH - 2, np.int64)


def assertion_dropped(s):
    (node,) = (node for node in s.nodes("Gather") if node.name.startswith(ASSERTION))
    node.input[1] = s.constant([0], np.int64)
    (gate,) = (node for node in s.graph.node if "logits" in node.output)
    gate.input[1] = s.constant(1, np.float32)


FAULTS = {  # the kind of cache, and what must fail in the check and in the replay
    newest_dropped: ("window", {"cache-wrap", "cache-wrap-padded", "cache-wrap-prompt"}, "cache-wrap"),
    junk_times_zero: ("window", {"cache-junk"}, "cache-junk"),
    last_slot_unwritten: ("static", {"cache-full", "cache-full-append"}, "cache-full"),
    assertion_dropped: ("static", {"cache-full"}, "cache-overflow"),
    junk_in_a_static_cache: ("static", {"cache-junk"}, "cache-junk"),
}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("window", {"cache-wrap", "cache-wrap-padded", "cache-wrap-prompt", "cache-junk"}),
        ("static", {"cache-full", "cache-junk"}),
    ],
)
def test_a_sound_export_passes_and_replays_its_own_scenarios(kind, names, checked):
    _, folder, report = checked(kind)
    assert names <= {each.name for each in report.scenarios if each.status == "passed"}
    assert_all_passed(replayed := exportkit.verify(folder))
    assert names <= {each.name for each in replayed.scenarios}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_fails_only_those_scenarios(plant, checked, tmp_path, monkeypatch):
    kind, in_check, in_replay = FAULTS[plant]
    model, folder, _ = checked(kind)
    faulty = rewrite(copy_of(folder, tmp_path), plant)
    monkeypatch.setattr(check, "failed_scenarios", lambda report: [])  # spares the search for the stage at fault
    report = exportkit.check(faulty, model, scenarios=[*ORDINARY, "cache-*"])
    assert {each.name for each in report.failures} == in_check
    assert in_replay in {each.name for each in exportkit.verify(faulty).failures}


@pytest.mark.slow
@pytest.mark.parametrize(("plant", "name"), [(newest_dropped, "cache-wrap"), (last_slot_unwritten, "cache-full")])
def test_a_tiled_past_shows_the_fault_too(plant, name, checked, tmp_path, monkeypatch):
    model, folder, _ = checked(FAULTS[plant][0])
    monkeypatch.setattr(scenarios, "_BOUNDED_REACH", 0)
    assert_all_passed(exportkit.check(folder, model, scenarios="cache-*"))
    (failure,) = exportkit.check(rewrite(copy_of(folder, tmp_path), plant), model, scenarios=name).failures
    assert failure.divergence and failure.stage == "saved files"


@pytest.mark.slow
@pytest.mark.parametrize(("plant", "name"), [(newest_dropped, "cache-wrap"), (last_slot_unwritten, "cache-full")])
def test_a_replay_reaches_the_end_of_a_long_buffer_through_padding(plant, name, out, monkeypatch):
    monkeypatch.setattr(scenarios, "_BOUNDED_REACH", 0)
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = tiny_model("gemma2", sliding_window=WINDOW, **layers)
    report = exportkit.export(model, out, target="portable", **OPTIONS[FAULTS[plant][0]]).report
    assert f"start from a tiled past: {name}" in " ".join(report.notes)
    assert_all_passed(exportkit.verify(out))
    assert f"{name}-after-padding" in [each.name for each in exportkit.verify(rewrite(out, plant)).failures]
