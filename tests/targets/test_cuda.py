"""`--target cuda`, on the CPU: its form, any padding, the masks of graph capture, and what its summary says.

Tests of logic take the fp32 graph, in which a fault can't hide behind rounding.
"""

import numpy as np
import onnxruntime
import pytest
import torch
from cuda_kernels import without_kernel
from faults import rewrite
from helpers import assert_all_passed, assert_close, cli, copy_of, graph_of, operators, rope_model, tokens
from onnx import TensorProto

import exportkit
from exportkit.contract.manifest import Manifest
from exportkit.targets import group_query_attention as gqa
from models.tiny import tiny_model

EXACT = {"target": "cuda", "dtype": "fp32"}
NOT_FOR_CAPTURE = "not for CUDA's graph capture"
WINDOW = 6  # of the tiny models


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def mask_of(*rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows])


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def eager_logits(model, ids, mask):
    with torch.no_grad():
        return model(ids, attention_mask=mask, position_ids=positions_of(mask)).logits


def capture_notes(folder):
    return [note for note in Manifest.read(folder).graph.notes if NOT_FOR_CAPTURE in note]


class Plain:
    """A plain session. With a `capacity`, the mask keeps that length, and past and present are one buffer."""

    def __init__(self, folder, rows, capacity=None):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self.session, self.capacity = onnxruntime.InferenceSession(folder / "onnx" / "model.onnx", options), capacity
        self.slots = Manifest.read(folder).spec.slots
        self.state = [np.full(slot.layout.sized(rows, capacity or 0), 9, slot.dtype) for slot in self.slots]

    def step(self, ids, mask, positions=None):
        positions = positions_of(mask)[:, -ids.shape[1] :] if positions is None else positions
        mask = torch.nn.functional.pad(mask, (0, self.capacity - mask.shape[1])) if self.capacity else mask
        binding = self.session.io_binding()
        for name, tensor in {"input_ids": ids, "attention_mask": mask, "position_ids": positions}.items():
            binding.bind_cpu_input(name, tensor.contiguous().numpy())
        binding.bind_output("logits")
        for slot, array in zip(self.slots, self.state, strict=True):
            buffer = ("cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            binding.bind_input(slot.past, *buffer)
            binding.bind_output(slot.present, *(buffer if self.capacity else ()))
        self.session.run_with_iobinding(binding)
        logits, *present = binding.copy_outputs_to_cpu()
        self.state = self.state if self.capacity else present
        return torch.from_numpy(logits)

    def play(self, ids, mask, ends):
        """The logits of all tokens, from steps that end at these columns."""
        steps = zip([0, *ends], ends, strict=False)
        return torch.cat([self.step(ids[:, start:end], mask[:, :end]) for start, end in steps], dim=1)


@pytest.fixture(scope="module")
def checked(checkpoint, tmp_path_factory):
    return exportkit.export(checkpoint, tmp_path_factory.mktemp("cuda") / "llama", target="cuda")


# The form


@pytest.mark.parametrize("options", [slow({}), {"quantize": "int4"}, slow({"quantize": "int8"})], ids=str)
def test_the_graph_has_the_form_of_the_fast_kernels(options, exported):
    _, folder = exported("llama", target="cuda", **options)
    graph, manifest = graph_of(folder).graph, Manifest.read(folder)
    stored = {each.name: each.data_type for each in graph.initializer}
    nodes = {op_type: [node for node in graph.node if node.op_type == op_type] for op_type in operators(folder)}
    assert [len(node.input) for node in nodes[gqa.OP_TYPE]] == [gqa.Input.TOTAL_SEQUENCE_LENGTH + 1] * 3
    assert {name in stored for node in nodes["RotaryEmbedding"] for name in node.input[2:]} == {True}
    assert not nodes.keys() & {"Cos", "Sin", "Loop", "Scan", "If"}
    assert {stored[node.input[2]] for node in nodes.get("MatMulNBits", [])} == (
        {TensorProto.FLOAT16} if options else set()
    )
    assert {slot.dtype for slot in manifest.spec.slots} == {"float16"}
    assert manifest.graph.shares_buffer


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"quantize": "int4"}),
        slow("llama", {"logits": "last"}),
        slow("gemma3_text", {"quantize": "int8"}),
        *(slow(name, {}) for name in ("qwen3", "gemma3_text", "mistral", "gpt2", "phi", "gptj", "opt", "falcon")),
    ],
    ids=str,
)
def test_cuda_has_a_kernel_for_each_node(model_type, options, exported):
    _, folder = exported(model_type, target="cuda", **options)
    assert without_kernel(folder) == set()
    assert operators(folder)[gqa.OP_TYPE] == 3
    assert capture_notes(folder) == []


@pytest.mark.parametrize(
    ("model_type", "options", "missing", "cause"),
    [
        ("llama", {"dtype": "fp32"}, {("GroupQueryAttention-1", "float")}, "no fp32 kernel"),
        slow("gemma2", {}, set(), "it has an If"),
        slow("mixtral", {}, {("Unique-11", "int64")}, "it has a Loop"),
        slow("gpt_oss", {}, {("Unique-11", "int64")}, "it has a Loop"),
        slow("bloom", {}, set(), "standard operators in attention: its attention adds more"),
        slow("lfm2", {}, set(), "standard operators in attention: its cache holds more"),
        slow("qwen3_next", {}, {("Unique-11", "int64")}, "standard operators in attention: its cache holds more"),
        slow("mamba", {}, set(), "it has no attention"),
    ],
    ids=str,
)
def test_the_summary_says_what_stands_against_capture(model_type, options, missing, cause, exported):
    _, folder = exported(model_type, target="cuda", **options)
    assert without_kernel(folder) == missing
    (note,) = capture_notes(folder)
    assert cause in note


@pytest.mark.slow
def test_the_summary_names_a_node_that_needs_a_copy_from_the_host(out):
    model = tiny_model("llama", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda _, args, x: x + x.shape[0] - x.shape[0])
    (note,) = capture_notes(exportkit.export(model, out, target="cuda", check=False).path)
    assert "needs a copy between the host and the device" in note


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_follow_the_length_are_not_stored(kind, out):
    result = exportkit.export(rope_model(kind), out, **EXACT)
    assert result.report.passed
    assert any("tables are computed at each step" in note for note in Manifest.read(out).graph.notes)


# Padding, in a plain session

PADDINGS = {
    "left": (["000111111", "111111111"], [6, 7, 8, 9]),
    "right": (["111000111", "111111111"], [6, 7, 8, 9]),
    "right in every row": (["110000111", "111100111"], [6, 7, 8, 9]),
    "holes": (["101001101", "011011011"], [6, 7, 8, 9]),
    "a row that starts late": (["000000011", "111111111"], [6, 7, 8, 9]),
    "later turns": (["011010011101"], [4, 5, 9, 12]),
}


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("model_type", ["llama", slow("gpt2")])
def test_any_padding_is_right(model_type, padding, exported):
    model, folder = exported(model_type, **EXACT)
    mask, ends = mask_of(*PADDINGS[padding][0]), PADDINGS[padding][1]
    ids = tokens(*mask.shape)
    assert_close(Plain(folder, len(mask)).play(ids, mask, ends)[mask == 1], eager_logits(model, ids, mask)[mask == 1])


def test_a_second_turn_of_a_batch_raises(exported):
    with pytest.raises(Exception, match="batch_size must be 1"):
        Plain(exported("llama", **EXACT)[1], 2).play(tokens(2, 6), mask_of("111111", "111111"), [3, 6])


@pytest.mark.parametrize("stride", [7, slow(1)])
def test_padding_inside_a_window_is_right_or_raises(stride, exported):
    """The masks of 9 tokens. Those with no padding between tokens, or no longer than the window, must not raise."""
    model, folder = exported("mistral", **EXACT)
    masks = mask_of(*(f"{number:09b}" for number in range(2**9 - 1, 0, -stride)))
    ids, plain, raised = tokens(*masks.shape), Plain(folder, 1), []
    expected, empty = eager_logits(model, ids, masks), plain.state
    for row, mask in enumerate(masks):
        plain.state = empty
        try:
            logits = plain.play(ids[row : row + 1], mask[None], [7, 8, 9])[0]
        except Exception as error:
            assert f"the_model_needs_no_padding_inside_a_full_window_of_{WINDOW}" in str(error)
            raised.append("".join(map(str, mask.tolist())).strip("0"))
        else:
            assert_close(logits[mask == 1], expected[row, mask == 1])
    assert raised
    assert all("0" in span and len(span) > WINDOW for span in raised)


def clamp_as_a_gpu_may(s):
    for node in (node for node in s.nodes("Gather") if node.name.startswith("the_model_needs")):
        s.change_input(node, 1, "Min", 0, np.int64)


def test_a_position_past_the_tables_raises_or_gives_nan(exported, tmp_path):
    _, folder = exported("llama", **EXACT)
    last = Manifest.read(folder).spec.max_positions - 1
    ids, mask, positions = tokens(1, 2), mask_of("11"), torch.tensor([[last, last + 1]])
    assert Plain(folder, 1).step(ids, mask, positions - 1).isfinite().all()
    with pytest.raises(Exception, match=f"the_model_needs_positions_below_{last + 1}"):
        Plain(folder, 1).step(ids, mask, positions)
    with pytest.raises(exportkit.InputError, match=f"can represent {last + 1} tokens"):
        exportkit.load(folder)(ids, position_ids=positions)
    assert Plain(rewrite(copy_of(folder, tmp_path), clamp_as_a_gpu_may), 1).step(ids, mask, positions).isnan().all()


# A mask of fixed length


@pytest.mark.parametrize("capacity", [12, 40])
@pytest.mark.parametrize("model_type", ["llama", "mistral", slow("gpt2"), slow("gemma2"), slow("gpt_oss")])
def test_a_mask_of_fixed_length_is_right(model_type, capacity, exported):
    model, folder = exported(model_type, **EXACT)
    ids, mask = tokens(1, 12), mask_of("001111111111")
    logits = Plain(folder, 1, capacity).play(ids, mask, [5, 6, 7, 10, 11, 12])
    assert_close(logits[mask == 1], eager_logits(model, ids, mask)[mask == 1])


def test_a_padded_batch_decodes_under_a_mask_of_fixed_length(exported):
    model, folder = exported("llama", **EXACT)
    ids, mask = tokens(2, 7), mask_of("1100111", "1111111")
    logits = Plain(folder, 2, 16).play(ids, mask, list(range(1, 8)))
    assert_close(logits[mask == 1], eager_logits(model, ids, mask)[mask == 1])


def test_new_padding_that_looks_like_the_masks_tail_raises(exported):
    with pytest.raises(Exception, match="the_model_needs_positions_that_count_the_real_tokens"):
        Plain(exported("llama", **EXACT)[1], 1, 16).play(tokens(1, 7), mask_of("1111110"), [4, 7])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bloom", "lfm2"])
def test_standard_attention_raises_on_a_mask_of_fixed_length(model_type, exported):
    _, folder = exported(model_type, target="cuda")
    plain = Plain(folder, 1)
    plain.state = Plain(folder, 1, capacity=8).state
    assert plain.step(tokens(1, 1), mask_of("1" * 9)).shape[1] == 1
    with pytest.raises(Exception, match=r"shape|broadcast"):
        plain.step(tokens(1, 1), mask_of("1" + "0" * 8))


# Export, check, verify and load


def test_the_checked_export_passes_and_verifies(checked):
    assert (without_kernel(checked.path), capture_notes(checked.path)) == (set(), [])
    assert_all_passed(checked.report)
    assert_all_passed(exportkit.verify(checked.path))
    steps = [step.step for each in checked.report.scenarios for step in each.steps]
    assert "step 20 (decode), with a mask of fixed length" in steps
    with pytest.raises(exportkit.InputError, match="has no cuda"):
        exportkit.verify(checked.path, provider="cuda")


def take_the_masks_last_columns(s):
    (capacity,) = (node for node in s.nodes("Shape") if node.input[0].startswith("past_key_values"))
    (is_fixed,) = (node for node in s.nodes("Equal") if node.input[0] == capacity.output[0])
    is_fixed.input[0] = s.constant([-1], np.int64)


@pytest.mark.slow
def test_the_check_finds_a_graph_that_is_wrong_only_under_a_mask_of_fixed_length(checked, checkpoint, tmp_path):
    folder = rewrite(copy_of(checked.path, tmp_path), take_the_masks_last_columns)
    (failure,) = exportkit.check(folder, checkpoint, scenarios="one-token").failures
    assert "with a mask of fixed length" in failure.explanation


def drop_the_windows_assertion(s):
    (assertion,) = (node for node in s.nodes("Gather") if "full_window" in node.name)
    (total,) = (node for node in s.nodes("ReduceSum") if node.output[0] == assertion.input[1])
    s.change_input(total, 0, "Mul", 0, np.int64)


@pytest.mark.slow
def test_the_check_sees_that_the_graph_refuses_what_it_must(exported, tmp_path):
    model, folder = exported("mistral", **EXACT)
    report = exportkit.check(folder, model, scenarios=["decode", "right-pad-row0"])
    assert [each.status for each in report.scenarios] == ["passed", "not run"]
    folder = rewrite(copy_of(folder, tmp_path), drop_the_windows_assertion)
    (failure,) = exportkit.check(folder, model, scenarios="right-pad-row0").failures
    assert "must refuse" in failure.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((name, {}) for name in ("qwen3", "gemma2", "gemma3_text", "mistral", "gpt2", "phi", "lfm2", "bloom")),
        *((name, {"dtype": "fp32"}) for name in ("gpt_oss", "mixtral", "qwen3_next")),  # fp16 tips their routers' ties
        ("llama", {"quantize": "int4"}),
        ("llama", {"logits": "last", "hidden_states": True, "inputs_embeds": True}),
        ("llama", {"hidden_states": True}),
    ],
    ids=str,
)
def test_a_family_passes_the_check_and_verifies(model_type, options, out):
    report = exportkit.export(tiny_model(model_type), out, target="cuda", **options).report
    left_out = {each.name: each.reason for each in report.scenarios if each.status != "passed"}
    refused = {"right-pad-row0", "right-pad-row1", "second-turn-padded"}
    assert left_out.keys() == (refused if Manifest.read(out).graph.packed_windows else set())
    assert all("the graph refuses" in reason for reason in left_out.values())
    assert_all_passed(exportkit.verify(out))


@pytest.mark.slow
def test_the_commands_take_the_target(checkpoint, out):
    for command in (["export", checkpoint, "-o", out, "--target", "cuda"], ["check", out], ["verify", out]):
        done = cli(*command)
        assert (done.returncode, "PASSED" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_generate_gives_eagers_tokens(model_type, beams, exported):
    model, folder = exported(model_type, **EXACT)
    settings = {"attention_mask": mask_of("0001111", "1111111"), "num_beams": beams, "max_new_tokens": 8}
    assert exportkit.load(folder).generate(tokens(2, 7), **settings).equal(model.generate(tokens(2, 7), **settings))


def test_a_cache_with_padding_can_be_continued_cropped_and_given_to_eager(exported):
    model, folder = exported("llama", **EXACT)
    lm, ids, mask = exportkit.load(folder), tokens(2, 9), mask_of("011010111", "111110011")
    expected, kept = eager_logits(model, ids, mask), mask == 1
    cache = lm(ids[:, :6], mask[:, :6]).cache
    cache.crop(4)
    with torch.no_grad():
        given = {"position_ids": positions_of(mask)[:, 4:], "past_key_values": cache.to_eager()}
        by_eager = model(ids[:, 4:], attention_mask=mask, **given).logits
    with pytest.raises(exportkit.InputError, match="were padding in an earlier call"):
        lm(ids[:, 4:], past_key_values=cache)
    for logits in (by_eager, lm(ids[:, 4:], mask, past_key_values=cache).logits):
        assert_close(logits[kept[:, 4:]], expected[:, 4:][kept[:, 4:]])


def test_load_refuses_padding_inside_a_full_window(exported):
    lm = exportkit.load(exported("mistral", **EXACT)[1])
    with pytest.raises(exportkit.InputError, match=r"row 1 has padding between its tokens.*Pad on the left"):
        lm(tokens(2, 8), mask_of("11111111", "11001111"))


# Other providers and runtimes


@pytest.mark.interop
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2", "gpt_oss"])
def test_webgpu_is_right_below_the_flash_kernels_32_tokens(model_type, exported):
    model, folder = exported(model_type, **EXACT)
    report = exportkit.check(folder, model, provider="webgpu", skip=["long-prompt", "left-pad-row0"])
    assert report.passed
    assert gqa.OP_TYPE not in report.fallbacks


@pytest.mark.interop
def test_load_refuses_the_driver_whose_flash_kernel_is_wrong(checked):
    failed = {each.name for each in exportkit.verify(checked.path, provider="webgpu").failures}
    assert failed == {"long-prompt", "left-pad-row0"}
    with pytest.raises(exportkit.ParityError, match="long-prompt"):
        exportkit.load(checked.path, providers="webgpu")


@pytest.mark.interop
def test_a_softcap_does_not_load_on_webgpu(exported):
    with pytest.raises(exportkit.InputError, match="Export with --target web"):
        exportkit.load(exported("gemma2", target="cuda")[1], providers="webgpu", verify=False)


@pytest.mark.interop
@pytest.mark.parametrize("lengths", [[7], [7, 3]])
def test_genai_gives_eagers_tokens_on_the_cpu(lengths, checked):
    import onnxruntime_genai as genai

    eager, runtime = tiny_model("llama"), genai.Model(str(checked.path))
    prompts = [tokens(1, length, seed=length) for length in lengths]
    expected = [eager.generate(each, max_new_tokens=5)[0, each.shape[1] :].tolist() for each in prompts]
    parameters = genai.GeneratorParams(runtime)
    parameters.set_search_options(batch_size=len(prompts), max_length=12, do_sample=False)
    generator, pad = genai.Generator(runtime, parameters), eager.config.pad_token_id
    generator.append_tokens(np.array([[*each[0].tolist(), *[pad] * (7 - each.shape[1])] for each in prompts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    assert [generator.get_sequence(row)[7:].tolist() for row in range(len(prompts))] == expected
