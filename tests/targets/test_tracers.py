"""FlatDecoder in a user's own call to each of torch's tracers, and the check of the file that comes out."""

import pytest
import torch
import transformers
from helpers import assert_all_passed, assert_close, cli, needs_v5, save_checkpoint, slow_if

import exportkit
from exportkit import ExportError, FlatDecoder, InputError
from models.tiny import save_custom_decoder, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
slow = pytest.mark.slow
TRACERS = ("loose", "strict", "old-onnx", "new-onnx")
ALL_OPTIONS = {"logits": "last", "inputs_embeds": True, "hidden_states": True}


def traced(flat, tracer, folder, inputs=None):
    """The file."""
    inputs, path = inputs or flat.example_inputs(), folder / ("model.onnx" if "onnx" in tracer else "model.pt2")
    names = {"input_names": flat.input_names, "output_names": flat.output_names}
    with exportkit.patched():
        if tracer == "old-onnx":
            torch.onnx.export(flat, inputs, path, dynamo=False, dynamic_axes=flat.dynamic_axes(), **names)
        elif tracer == "new-onnx":
            torch.onnx.export(flat, inputs, path, dynamo=True, dynamic_shapes=flat.dynamic_shapes(), **names)
        else:
            program = torch.export.export(flat, inputs, dynamic_shapes=flat.dynamic_shapes(), strict=tracer == "strict")
            torch.export.save(program, path)
    return path


def small(model_type="llama", **settings):
    return tiny_model(model_type, num_hidden_layers=1, **settings)


@pytest.mark.parametrize("tracer", slow_if(TRACERS, lambda tracer: tracer != "old-onnx"))
@pytest.mark.parametrize(
    "model_type",
    ["llama", *(pytest.param(name, marks=slow) for name in ("gpt2", "mistral"))]
    + [pytest.param(name, marks=[slow, needs_v5]) for name in ("mixtral", "falcon_h1", "mamba2")]
    + [pytest.param("qwen3_next", marks=needs_v5)],
)
def test_a_trace_is_right_at_every_size(model_type, tracer, tmp_path):
    model = tiny_model(model_type)
    assert_all_passed(exportkit.check(traced(FlatDecoder(model), tracer, tmp_path), model))


@pytest.mark.parametrize("tracer", slow_if(TRACERS, lambda tracer: tracer in ("loose", "new-onnx")))
def test_the_options_of_a_model_in_training_mode(tracer, tmp_path):
    model = tiny_model("gpt2", n_layer=1, resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5).train()
    model.transformer.h[0].attn.eval()

    def state():
        return [(each.training, len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]

    before = state()
    path = traced(FlatDecoder(model, **ALL_OPTIONS), tracer, tmp_path)
    assert state() == before
    assert_all_passed(exportkit.check(path, model))


def test_a_call_in_training_mode_has_no_dropout():
    model = tiny_model("gpt2", n_layer=1, resid_pdrop=0.5).train()
    model.gradient_checkpointing_enable()  # which turns the cache off
    flat = FlatDecoder(model).train()
    inputs = flat.example_inputs(past=0)
    logits = flat(*inputs)[0].detach()
    assert flat.eval() is flat and model.training
    assert_close(logits, model.eval()(inputs[0]).logits)


def test_an_adapter_is_traced_with_its_positions_and_without_its_dropout(tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(small(), settings)
    assert_all_passed(exportkit.check(traced(FlatDecoder(model, hidden_states=True), "old-onnx", tmp_path), model))
    model.register_forward_hook(lambda module, args, output: output)
    with pytest.raises(InputError, match="a wrapper's hooks"):
        FlatDecoder(model)


@pytest.mark.parametrize("tracer", slow_if(TRACERS, lambda tracer: tracer != "old-onnx"))
def test_a_models_own_code_is_traced(tracer, tmp_path):
    source = save_custom_decoder(tmp_path / "lantern")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
    assert_all_passed(exportkit.check(traced(FlatDecoder(model), tracer, tmp_path), model))


@slow
def test_strict_export_leaves_nothing_on_a_models_own_module(tmp_path):
    class Remembering(torch.nn.Module):
        def forward(self, x):
            self.last = x
            return x

    model = small()
    model.model.norm = torch.nn.Sequential(model.model.norm, own := Remembering())
    flat = FlatDecoder(model)
    before = getattr(own, "last", None)
    traced(flat, "strict", tmp_path)
    assert getattr(own, "last", None) is before


def test_the_old_tracer_takes_a_size_for_a_number(tmp_path):
    def change(module, args, output):
        length = total = output.shape[1] + 0
        total += 2
        total *= 3
        total //= 2
        return output * (total - (length + 2) * 3 // 2 + 1)

    model = small()
    model.model.norm.register_forward_hook(change)
    assert_all_passed(exportkit.check(traced(FlatDecoder(model), "old-onnx", tmp_path), model, scenarios="decode"))


def test_the_old_tracer_scatters_a_truth_value(tmp_path):
    def keep_largest(module, args, output):
        return output * torch.zeros_like(output, dtype=torch.bool).scatter_(-1, output.topk(20).indices, True)

    model = small()
    model.model.norm.register_forward_hook(keep_largest)
    assert_all_passed(exportkit.check(traced(FlatDecoder(model), "old-onnx", tmp_path), model, scenarios="decode"))


def test_the_names_are_those_of_an_export():
    flat = FlatDecoder(small(), **ALL_OPTIONS)
    states = ["0.key", "0.value"]
    assert flat.input_names == ["inputs_embeds", "attention_mask", "position_ids"] + [
        f"past_key_values.{n}" for n in states
    ]
    assert flat.output_names == ["logits", *(f"present.{name}" for name in states), "last_hidden_state"]
    assert flat.dynamic_axes()["logits"] == {0: "batch_size"}
    assert flat.dynamic_axes()["present.0.key"] == {0: "batch_size", 2: "total_sequence_length"}


def test_strict_export_outside_the_patches_is_refused():
    flat = FlatDecoder(small())
    with pytest.raises(Exception, match=r"inside `with exportkit\.patched"):
        torch.export.export(flat, flat.example_inputs(), dynamic_shapes=flat.dynamic_shapes(), strict=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch.stack([token.tanh() for token in x.unbind(1)], dim=1),
        lambda x: torch.cat([x[:, start : start + 64].tanh() for start in range(0, x.shape[1], 64)], dim=1),
        lambda x: x / int(x.shape[1]),
        lambda x: x * torch.tensor([1.0] * len(x))[:, None, None],
    ],
    ids=["tokens", "chunks", "number", "rows"],
)
def test_the_old_tracer_may_not_bake_in_a_size(change, tmp_path):
    model = small()
    model.model.norm.register_forward_hook(lambda module, args, output: change(output))
    with pytest.raises(ExportError, match=r"would bake in the sizes .* near test_tracers\.py:\d+"):
        traced(FlatDecoder(model), "old-onnx", tmp_path)


def test_the_old_tracer_may_not_bake_in_an_empty_past(tmp_path):
    flat = FlatDecoder(small())
    with pytest.raises(ExportError, match="two cached ones"):
        traced(flat, "old-onnx", tmp_path, flat.example_inputs(past=0))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return traced(FlatDecoder(small(), hidden_states=True), "loose", tmp_path_factory.mktemp("bare"))


def test_a_bare_program_is_compared_with_the_model_that_is_named(bare):
    assert_all_passed(exportkit.check(bare, small(), scenarios="decode"))
    assert not exportkit.check(bare, small(seed=1), scenarios="decode").passed
    other = small()  # the same logits from other hidden states
    with torch.no_grad():
        other.model.norm.weight *= 2
        other.lm_head.weight /= 2
    (failure,) = exportkit.check(bare, other, scenarios="decode").failures
    assert failure.divergence.tensor == "last_hidden_state"


@slow
def test_the_command_checks_a_bare_program(bare, tmp_path):
    checkpoint = save_checkpoint(small(), tmp_path / "model")
    assert cli("check", bare, "--model", checkpoint).returncode == 0
    assert "--model" in cli("check", bare).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 2}, "it takes 2 states and returns 2, and the model has 4"),
        ({"num_key_value_heads": 1}, r"past_key_values.0.key has shape \[any, 2, any, 16\], not \[any, 1, any, 16\]"),
        ({"vocab_size": 130}, r"logits has shape \[any, any, 128\], not \[any, any, 130\]"),
    ],
)
def test_a_bare_program_of_another_model_is_refused(settings, message, bare):
    with pytest.raises(InputError, match=f"does not fit .*{message}"):
        exportkit.check(bare, tiny_model("llama", **{"num_hidden_layers": 1} | settings))


def test_other_programs_are_refused(tmp_path):
    model, path = small(), tmp_path / "model.pt2"
    flat, half = FlatDecoder(model), FlatDecoder(small().bfloat16())
    with exportkit.patched():
        programs = {
            "traced at fixed sizes: the batch_size of input_ids is always 2": (flat, flat.example_inputs()),
            r"as torch\.bfloat16 on cpu": (half, half.example_inputs()),
            "does not take .*input_ids": (torch.nn.Tanh(), (torch.ones(2, 2),)),
        }
        programs = {message: torch.export.export(*call) for message, call in programs.items()}
    for message, program in programs.items():
        torch.export.save(program, path)
        with pytest.raises(InputError, match=message):
            exportkit.check(path, model)
    path.write_text("no program")
    with pytest.raises(InputError, match="can't load"):
        exportkit.check(path, model)
