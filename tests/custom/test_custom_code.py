"""Habits of real custom code. The expected logits come from the same weights in a model that has none of them."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_all_passed, assert_close, cli, needs_v5, slow_if, tokens
from modeling_heron import Heron, HeronConfig
from safetensors.torch import save_file

import exportkit
from exportkit import ExportError, InputError
from exportkit.loading.source import open_source
from models.tiny import randomize

CODE = Path(__file__).with_name("modeling_heron.py").read_text(encoding="utf-8")
IDS = tokens(2, 40)


def heron(*habits):
    torch.manual_seed(0)
    model = Heron(HeronConfig(habits))
    randomize(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model.eval()


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(ids, torch.ones_like(ids), torch.arange(ids.shape[1]).expand_as(ids), use_cache=False).logits


def saved(folder, *habits, model=None, before="", after="", **settings):
    folder = folder / "_".join(["heron", *habits]).replace("-", "_")
    folder.mkdir()
    (folder / "modeling_heron.py").write_text(f"{before}\n{CODE}\n{after}" if before or after else CODE)
    classes = {"AutoConfig": "modeling_heron.HeronConfig", "AutoModelForCausalLM": "modeling_heron.Heron"}
    config = {"model_type": "heron", "auto_map": classes, "habits": habits, "rope_scaling": None} | settings
    (folder / "config.json").write_text(json.dumps({"transformers_version": "4.40.0"} | config))
    weights = (model or heron()).state_dict()
    if settings.get("tie_word_embeddings"):
        del weights["head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def exported(folder, out, **options):
    return exportkit.export(folder, out, trust_remote_code=True, **options)


def loaded_logits(folder):
    source = open_source(folder, trust_remote_code=True)
    with exportkit.patched():
        return logits_of(source.eager())


@pytest.mark.parametrize("habit", ["item", "reads-scaling", "casts-itself", "no-post-init", "head-mask"])
def test_code_for_transformers_4_loads_with_its_own_weights(habit, tmp_path):
    assert_close(loaded_logits(saved(tmp_path, habit)), logits_of(heron()))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": {"type": "stretch", "by": 5}},
        pytest.param({"rope_parameters": {"rope_type": "stretch", "by": 5, "rope_theta": 1e4}}, marks=needs_v5),
    ],
    ids=["as published", "saved again by transformers 5"],
)
def test_a_scaling_of_its_own_kind_reaches_the_code(settings, tmp_path):
    expected = heron()
    expected.angles.slowdown = 5
    assert_close(loaded_logits(saved(tmp_path, "reads-scaling", **settings)), logits_of(expected))


THETA = """
import copy
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
build = Angles.__init__
def with_theta(self, config):
    build(self, config)
    local = copy.copy(config)
    local.num_attention_heads, local.rope_theta, local.rope_scaling = HEADS, 50.0, {"rope_type": "default"}
    self.thetas = getattr(config, "rope_theta", 1e4), LlamaRotaryEmbedding(config=local).inv_freq[4].item() ** -2
Angles.__init__ = with_theta
"""


def test_rope_theta_is_read_and_set_as_in_transformers_4(tmp_path):
    folder = saved(tmp_path, after=THETA, rope_theta=500.0, rope_scaling={"type": "linear", "factor": 1.0})
    assert open_source(folder, trust_remote_code=True).eager().angles.thetas == pytest.approx((500, 50))


LOADING_HOOK = """
def load(self, state, prefix, *rest):
    state[prefix + "out.weight"] = state[prefix + "out.weight"] * %s
    nn.Module._load_from_state_dict(self, state, prefix, *rest)
Layer._load_from_state_dict = load
"""


@needs_v5
def test_a_loading_hook_that_transformers_skips_is_refused_if_it_matters(tmp_path):
    assert_close(loaded_logits(saved(tmp_path, after=LOADING_HOOK % 1)), logits_of(heron()))
    source = open_source(saved(tmp_path, "item", after=LOADING_HOOK % 2), trust_remote_code=True)
    for load in (source.eager, source.skeleton):
        with pytest.raises(InputError, match=r"changes weights as they are loaded, in Layer.*transformers==4.47.1"):
            load()


def test_a_generate_beside_the_checkpoint_or_on_the_instance_is_noted(tmp_path):
    folder, model = saved(tmp_path), heron()
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text("def generate(model): ...")
    model.generate = print
    for source in (open_source(folder, trust_remote_code=True), open_source(model)):
        assert any("has its own generate" in note for note in source.notes)


def test_nothing_is_added_to_a_scaling(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0}
    model = open_source(saved(tmp_path, rope_scaling=scaling), trust_remote_code=True).eager()
    with exportkit.patched():
        assert model.config.rope_scaling == scaling


@pytest.mark.parametrize(("settings", "gain"), [({}, 1), ({"max_length": 60}, 3)])
def test_a_config_keeps_what_transformers_5_drops(settings, gain, tmp_path):
    expected = heron("sorted-experts")
    folder = saved(tmp_path, "reads-settings", "sorted-experts", model=expected, top_k=2, **settings)
    for layer in expected.layers:
        layer.mlp.chosen = 2
    assert_close(loaded_logits(folder), gain * logits_of(expected))


OWN_TYING = "def tie(self):\n    self.head.weight = self.embed.weight\nHeron.tie_weights = tie"


@pytest.mark.parametrize("after", ["", "Heron._tied_weights_keys = None", OWN_TYING])
def test_the_old_ways_to_tie_a_head(after, tmp_path):
    expected = heron()
    expected.head.weight = expected.embed.weight
    assert_close(loaded_logits(saved(tmp_path, after=after, tie_word_embeddings=True)), logits_of(expected))


REMOVED = """
from transformers import DisjunctiveConstraint
from transformers.generation.beam_search import BeamScorer
from transformers.modeling_utils import Conv1D
from transformers.utils.import_utils import is_tf_available, is_torch_fx_available
assert is_torch_fx_available() and not is_tf_available() and Conv1D(2, 3).nf == 2
try:
    from transformers import NameOfALaterVersion
    raise AssertionError("the code's own fallback was not taken")
except ImportError:
    pass
"""


@needs_v5
def test_removed_names_are_there_for_the_import_alone(tmp_path):
    assert_close(loaded_logits(saved(tmp_path, before=REMOVED)), logits_of(heron()))
    assert not hasattr(sys.modules["transformers"], "DisjunctiveConstraint")
    assert "transformers.generation.beam_search" not in sys.modules
    assert not hasattr(transformers.PreTrainedModel, "get_head_mask")
    assert transformers.LlamaConfig().rope_scaling["rope_type"] == "default"


@needs_v5
def test_using_a_removed_name_gives_the_line_and_the_version(tmp_path):
    folder = saved(tmp_path, before=REMOVED + "DisjunctiveConstraint([[1]])")
    with pytest.raises(InputError) as raised:
        open_source(folder, trust_remote_code=True)
    message = str(raised.value)
    assert "has no DisjunctiveConstraint, at modeling_heron.py:12\n    DisjunctiveConstraint([[1]])" in message
    assert "pip install transformers==4.47.1" in message
    assert "config.json" not in message


def test_a_missing_package_is_named(tmp_path):
    with pytest.raises(InputError, match="pip install heron_kernels"):
        open_source(saved(tmp_path, before="import heron_kernels"), trust_remote_code=True)


@pytest.mark.parametrize("order", slow_if(["tokens-first", "tokens-second", "tokens-last"], "tokens-first".__ne__))
def test_a_cache_in_another_order_has_the_usual_one_in_the_graph(order, tmp_path, out):
    done = exported(saved(tmp_path, order), out)
    assert_all_passed(done.report)
    assert done.fusions["attention"] == 3
    model, ones, lm = heron(order), torch.ones_like(IDS), exportkit.load(out)
    with torch.no_grad():  # 2 rows of 2 tokens in 2 groups: no shape tells the axes apart
        theirs = model(IDS[:, :2], ones[:, :2], torch.arange(2).expand(2, 2)).past_key_values
    assert_close(lm(IDS[:, 2:], past_key_values=theirs).logits, logits_of(model)[:, 2:])
    ours = lm(IDS[:, :2]).past_key_values
    assert_close(ours.to_legacy_cache()[2][0], theirs[2][0])
    with pytest.raises(InputError, match="to_legacy_cache"):
        ours.to_eager()


@pytest.mark.parametrize("format", slow_if(["onnx", "pt2"], "pt2".__eq__))
def test_a_growing_table_sets_no_limit(format, tmp_path, out):
    assert_all_passed(exported(saved(tmp_path, "growing-table", "scripted"), out, format=format).report)
    long = tokens(1, 700)
    assert_close(exportkit.load(out)(long).logits, logits_of(heron(), long))


def test_a_growing_table_lets_the_weights_stream(tmp_path):
    assert open_source(saved(tmp_path, "growing-table"), trust_remote_code=True).skeleton().placeholders


def test_a_live_model_whose_table_has_grown(out):
    model = heron("growing-table")
    logits_of(model)
    table = model.angles.table
    exportkit.export(model, out, check=False)
    long = tokens(1, 200)
    assert_close(exportkit.load(out)(long).logits, logits_of(heron(), long))
    assert model.angles.table is table


def test_a_live_table_that_is_not_the_first_one_grown_stays():
    model = heron("growing-table")
    model.angles.covered, model.angles.table = 64, torch.arange(64)[:, None] * model.angles.speeds / 7
    assert_close(logits_of(open_source(model).merged()), logits_of(model))


def test_a_first_pass_that_rescales_weights_leaves_the_callers_alone():
    def rescale_once(layer, _):
        if not hasattr(layer, "is_rescaled"):
            layer.is_rescaled = layer.out.weight.data.div_(2) is not None

    model, expected = heron(), heron()
    model.layers[1].register_forward_pre_hook(rescale_once)
    expected.layers[1].out.weight.data /= 2
    source = open_source(model)
    for each in (source.eager(), source.merged(), model):
        assert_close(logits_of(each), logits_of(expected))


@pytest.mark.parametrize("format", slow_if(["onnx", "pt2"], "pt2".__eq__))
@pytest.mark.parametrize("habit", slow_if(["tensor-branch", "number-branch"], "number-branch".__eq__))
def test_a_branch_on_the_positions_is_asserted(habit, format, tmp_path, out):
    done = exported(saved(tmp_path, habit), out, format=format)
    assert_all_passed(done.report)
    assert any("branches on a tensor's value at modeling_heron.py" in note for note in done.notes)
    lm, long = exportkit.load(out), tokens(1, 301)
    assert_close(lm(long[:, :300]).logits, logits_of(heron(habit), long[:, :300]))
    with pytest.raises(InputError, match="can represent 300 tokens"):
        lm(long)
    with pytest.raises(Exception, match=r"the_model_needs|its branch at|Runtime assertion"):
        lm._runner.run(exportkit.runtime.runner.Feed.of(long, torch.ones_like(long)), None)


@pytest.mark.slow
def test_a_branch_on_the_activations_is_asserted_in_every_layer(tmp_path, out):
    model = heron()
    model.layers[2].out.bias.data[0] = 2e4
    exported(saved(tmp_path, "clamps", model=heron()), out, check=False)
    assert_close(exportkit.load(out)(IDS).logits, logits_of(heron()))
    model.layers[2].out.bias.data[0] = 0
    model.layers[2].out.weight.data *= 1e5  # which the skeleton's zeros hide
    (tmp_path / "large").mkdir()
    exported(saved(tmp_path / "large", "clamps", model=model), out, check=False, force=True)
    with pytest.raises(Exception, match="its_branch_at_modeling_heron_py"):
        exportkit.load(out)(IDS)


@pytest.mark.slow
def test_a_branch_that_goes_both_ways_is_refused_in_a_few_lines(tmp_path, out):
    result = cli("export", saved(tmp_path, "by-sign"), "-o", out, "--trust-remote-code")
    line = CODE.splitlines().index('        if "by-sign" in self.habits and x[0, 0, 0] > 0:') + 1
    message = result.stderr[result.stderr.index("Error:") :]
    assert (result.returncode, len(message.splitlines())) == (3, 3)
    assert f"modeling_heron.py:{line}" in message
    assert "torch.where" in message
    assert "def forward" not in result.stderr


@pytest.mark.slow
def test_a_shortcut_for_no_padding_is_traced_for_its_guards(tmp_path, out):
    done = exported(saved(tmp_path, "skips-mask", "late-shortcut"), out)
    assert_all_passed(done.report)
    with pytest.raises(InputError, match="can represent 300 tokens"):
        exportkit.load(out)(tokens(1, 301))


@pytest.mark.slow
def test_a_shortcut_that_differs_on_long_prompts_fails_the_check(tmp_path, out):
    with pytest.raises(exportkit.ParityError, match="far-prompt"):
        exported(saved(tmp_path, "window-onto-past"), out)


LATE_CHANGES = {
    "logarithm": "<= 300 where past_sequence_length is 0",
    "logarithm-key": "can represent 300 tokens",
    "long-first-step": "<= 300 where past_sequence_length is 0",
}


@pytest.mark.parametrize("habit", slow_if(LATE_CHANGES, "logarithm".__ne__))
def test_a_change_at_a_far_length_becomes_a_guard(habit, tmp_path, out):
    exported(saved(tmp_path, habit), out, check=False)
    lm, long = exportkit.load(out), tokens(1, 301)
    assert_close(lm(long[:, :300]).logits, logits_of(heron(habit), long[:, :300]))
    with pytest.raises(InputError, match=LATE_CHANGES[habit]):
        lm(long)


@pytest.mark.slow
@pytest.mark.parametrize("habits", [("rare-first-step",), ("masked-experts", "full-experts")], ids=" ".join)
def test_a_branch_that_can_be_neither_kept_nor_asserted_is_refused(habits, tmp_path, out):
    with pytest.raises(ExportError, match="depends on a tensor's values"):
        exported(saved(tmp_path, *habits, model=heron(*habits)), out, check=False)


@pytest.mark.slow
def test_a_truth_value_from_item_is_asserted(tmp_path, out):
    done = exported(saved(tmp_path, "rare-token"), out, check=False)
    assert any("branches on a tensor's value" in note for note in done.notes)
    assert_close(exportkit.load(out)(IDS).logits, logits_of(heron()))


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["sorted-experts", "masked-experts"])
def test_a_loop_that_skips_idle_experts(habit, tmp_path, out):
    assert_all_passed(exported(saved(tmp_path, habit, model=heron(habit)), out).report)
    assert_close(exportkit.load(out)(IDS).logits, logits_of(heron(habit)))


@pytest.mark.slow
def test_a_skip_that_changes_the_result_is_refused(tmp_path, out):
    folder = saved(tmp_path, "masked-experts", "busy-experts-count", model=heron("masked-experts"))
    with pytest.raises(ExportError, match=r"skips work at modeling_heron.py:\d+ that would change"):
        exported(folder, out, check=False)


def test_the_reference_has_a_cache_across_a_rope_switch(tmp_path, out):
    folder = saved(tmp_path, "old-cache", "switch", rope_scaling={"type": "longrope"}, switch=90)
    report = exported(folder, out).report
    assert_all_passed(report)
    assert "rope-switch" in [each.name for each in report.scenarios]


@pytest.mark.slow
def test_constrained_decoding_of_code_that_casts_itself(tmp_path, out):
    habits = ("tokens-second", "growing-table", "logarithm", "casts-itself", "head-mask")
    assert_all_passed(exported(saved(tmp_path, *habits), out).report)
    allowed, expected = torch.arange(10, 30), IDS[:1, :5]
    for _ in range(8):
        best = allowed[logits_of(heron(), expected)[0, -1, allowed].argmax()]
        expected = torch.cat([expected, best.view(1, 1)], 1)
    options = {"max_new_tokens": 8, "prefix_allowed_tokens_fn": lambda *_: allowed.tolist()}
    assert exportkit.load(out).generate(IDS[:1, :5], **options).equal(expected)


def test_a_failure_in_forward_names_the_line(tmp_path, out):
    folder = saved(tmp_path, after="def fail(self, *_):\n    return self.no_such_method()\nAngles.forward = fail")
    with pytest.raises(ExportError, match=r"at modeling_heron.py:\d+\n    return self.no_such_method\(\)"):
        exported(folder, out)
