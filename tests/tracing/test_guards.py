"""A branch on a size is asserted in the graph, as itself: the export is right on one side and raises on the other."""

import json

import pytest
import sympy
import torch
from helpers import assert_all_passed, assert_close, graph_of, slow_if, tokens
from sized import Eager, Graph, Program, logits_after, with_sizes, with_visible

import exportkit
from exportkit import InputError
from exportkit.contract.guards import Guard
from exportkit.tracing.branches import Branch, admit_parts, establish_guards, longest_total
from exportkit.tracing.sizes import B, S, T
from models.tiny import tiny_model

slow = pytest.mark.slow


def llama():
    return tiny_model("llama", num_hidden_layers=1, max_position_embeddings=4096)


def doubling(condition):
    return with_sizes(llama(), 0, lambda x, *sizes: x * 2 if condition(*sizes) else x)


# A condition of (batch, new, total), then calls as (batch, lengths) at which it stays false, and at which it turns.
BRANCHES = {
    "length": (lambda b, s, t: s > 200, [(1, [200]), (2, [200, 200, 1])], [(1, [201]), (2, [5, 201])]),
    "tokens": (lambda b, s, t: b * s > 512, [(8, [64]), (1, [512, 512])], [(8, [100]), (1, [513]), (513, [1])]),
    "total": (lambda b, s, t: t > 200, [(1, [199, 1])], [(1, [200, 1]), (1, [201])]),
    "batch": (lambda b, s, t: b > 4, [(4, [300])], [(5, [1])]),
    "one length": (lambda b, s, t: s == 300, [(1, [299]), (1, [301])], [(1, [300])]),
    "a multiple": (lambda b, s, t: t % 128 == 0, [(1, [127, 2])], [(1, [127, 1]), (1, [256])]),
    "the past": (lambda b, s, t: t - s >= 300, [(1, [299, 50])], [(1, [300, 1])]),
    "a float": (lambda b, s, t: 0.5 * s / 100 > 1.5, [(1, [300])], [(1, [301])]),
    "inside a shortcut": (lambda b, s, t: s == 1 and t > 300, [(1, [299, 1, 100])], [(1, [300, 1]), (2, [300, 1])]),
    "a first prompt": (lambda b, s, t: s == t and s > 300, [(1, [300, 400])], [(1, [301])]),
}
QUICK = [("length", "onnx"), ("inside a shortcut", "onnx"), ("tokens", "pt2")]
CASES = [(name, format) for name in BRANCHES for format in ("onnx", "pt2")]


@pytest.mark.parametrize(
    ("name", "format"), [pytest.param(*each, marks=() if each in QUICK else slow) for each in CASES]
)
def test_the_graph_asserts_the_guard_itself(name, format, out):
    condition, inside, outside = BRANCHES[name]
    model = doubling(condition)
    result = exportkit.export(model, out, format=format, check=False)
    assert any("branches at test_guards.py" in note for note in result.notes)
    graph, lm = Graph(out) if format == "onnx" else Program(out), exportkit.load(out)
    for call in inside:
        assert_close(logits_after(graph, *call), logits_after(Eager(model), *call))
    for batch, lengths in outside:
        with pytest.raises(Exception, match=r"the_model_needs|The model needs|Guard failed"):
            logits_after(graph, batch, lengths)
        cache = lm(tokens(batch, lengths[0])).cache if len(lengths) > 1 else None
        with pytest.raises(InputError, match=r"branches at test_guards.py|can represent 200"):
            lm(tokens(batch, lengths[-1]), cache=cache)


def test_a_guarded_export_passes_its_check_and_states_its_limit(out):
    assert_all_passed(exportkit.export(doubling(BRANCHES["total"][0]), out).report)
    assert json.loads((out / "exportkit.json").read_text())["spec"]["max_length"] == 200


def test_an_ordinary_model_needs_no_assertion(exported):
    _, folder = exported("llama")
    spec = json.loads((folder / "exportkit.json").read_text())["spec"]
    assert (spec["guards"], spec["max_length"], spec["splits_calls"]) == ([], None, True)
    assert not [node.name for node in graph_of(folder).graph.node if "needs" in node.name]


def guards_of(*conditions):
    return establish_guards([Branch(each, "model.py:1", False) for each in conditions], trace_in=None)


def test_what_holds_at_every_size_is_proved_and_dropped():
    assert guards_of(sympy.Ne(B * S, 1), S * T > S, sympy.Eq(sympy.Mod(4 * S + 1, 2), 1)) == ()
    assert [guard.text for guard in guards_of(S * T < 2**40)] == [f"sequence_length*total_sequence_length < {2**40}"]


@pytest.mark.parametrize("condition", [S <= 20, sympy.Ne(T, 50), B <= 2, sympy.log(S) < 9], ids=str)
def test_a_guard_that_cuts_out_ordinary_sizes_or_has_no_onnx_form_is_refused(condition):
    with pytest.raises(exportkit.ExportError, match=r"branches on a size \(.*\) at model.py:1"):
        guards_of(condition)


@pytest.mark.parametrize(
    ("condition", "longest", "parts"),
    [(T <= 200, 200, True), (B * T < 600, 599, True), (S <= 200, None, True), (sympy.Ne(S, 300), None, False)],
    ids=str,
)
def test_what_follows_from_a_guard(condition, longest, parts):
    guards = guards_of(condition)
    assert (longest_total(guards), admit_parts(guards)) == (longest, parts)


def test_a_limit_on_the_length_is_stated_plainly_and_once():
    guards = guards_of(T - S <= 512, sympy.Eq(T, sympy.Min(T, 512)))
    assert [guard.text for guard in guards] == ["total_sequence_length <= 512"]


def test_a_manifest_with_an_unknown_operator_is_damaged():
    with pytest.raises(ValueError, match="no guard"):
        Guard(["eval", "batch_size"], "", "")


def test_the_models_own_assertion_on_its_data_stays(out):
    model = llama()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: torch._assert_async((args[0] != 127).all()))
    lm = exportkit.load(exportkit.export(model, out, check=False).path)
    assert_close(lm(tokens(1, 4)).logits, model(tokens(1, 4)).logits)
    with pytest.raises(Exception, match="its_own_assertion"):
        lm(torch.tensor([[5, 127]]))


WHOLE_CALLS = {
    "a length as a number": lambda x, b, s, t: x * torch.where(torch.full((), s) > 600, 2, 1),
    "a largest index": lambda x, b, s, t: x * (1 + (torch.arange(t).max() > 600)),
    "an index into the call": lambda x, b, s, t: x * (1 + (torch.arange(s) > 600))[:, None],
    "a running sum": lambda x, b, s, t: x * (1 + (torch.ones_like(x).cumsum(1) > 600)),
    "a default axis": lambda x, b, s, t: x * (x[..., 0].argsort().argsort() < 300)[..., None],
    "a selection": lambda x, b, s, t: x * (1 + (x[..., 0][x[..., 0] > 0].sum() > 50)),
    "a shift": lambda x, b, s, t: x + torch.nn.functional.pad(x, (0, 0, 600, 0))[:, :s],
}


@pytest.mark.parametrize("name", slow_if(WHOLE_CALLS, lambda name: name != "a length as a number"))
def test_a_model_that_looks_at_the_whole_call_is_never_run_in_chunks(name, out):
    model = with_sizes(llama(), 0, WHOLE_CALLS[name])
    lm = exportkit.load(exportkit.export(model, out, check=False).path)
    ids = tokens(1, 700)
    assert_close(lm(ids).logits, model(ids, torch.ones_like(ids)).logits)


@pytest.mark.parametrize("options", [{}, pytest.param({"format": "pt2"}, marks=slow)], ids=str)
def test_a_mask_that_looks_ahead_is_never_run_in_chunks(options, out):
    model = with_visible(llama(), lambda query, key, is_real: ((key <= query) | (key == query + 600)) & is_real)
    lm, ids = exportkit.load(exportkit.export(model, out, check=False, **options).path), tokens(1, 700)
    assert_close(lm(ids).logits, model(ids, torch.ones_like(ids)).logits)


@slow
def test_a_cond_on_a_length_is_never_run_in_chunks(out):
    model = with_sizes(llama(), 0, lambda x, b, s, t: torch.cond(s > 600, lambda y: y * 2, torch.clone, (x,)))
    lm, ids = exportkit.load(exportkit.export(model, out, check=False, format="pt2").path), tokens(1, 700)
    assert_close(lm(ids).logits, model(ids, torch.ones_like(ids)).logits)


@pytest.mark.parametrize("read", [torch.clone, pytest.param(torch.Tensor.item, marks=slow)])
def test_a_branch_on_a_value_is_refused_even_if_the_model_catches_the_error(read, out):
    def doubled_if_positive(x, *sizes):
        try:
            return x * 2 if read(x[0, 0, 0]) > 0 else x
        except Exception:
            return x

    with pytest.raises(exportkit.ExportError, match="depends on a tensor's values"):
        exportkit.export(with_sizes(llama(), 0, doubled_if_positive), out)


def test_a_guard_on_an_unknown_size_is_no_guard():
    with pytest.raises(ValueError, match="is no guard"):
        Guard(["<", "width", 3], "", "")


def test_a_stock_model_is_traced_once(out, monkeypatch):
    traces, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: traces.append(1) or export(*args, **kwargs))
    exportkit.export(llama(), out, check=False)
    assert len(traces) == 1


def test_places_in_the_sequence_allow_chunks(out):
    model = with_sizes(llama(), 0, lambda x, b, s, t: x * (1 + (torch.arange(s) + (t - s) > 600))[:, None])
    exportkit.export(model, out, check=False)
    assert json.loads((out / "exportkit.json").read_text())["spec"]["splits_calls"]
    ids = tokens(1, 700)
    assert_close(exportkit.load(out)(ids).logits, model(ids, torch.ones_like(ids)).logits)
