"""`exportkit.patched()`. Runs on every supported transformers."""

import copy
import itertools
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from helpers import assert_close, run_python, slow_if
from torch._dynamo.exc import UserError
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree
from transformers import DynamicCache

import exportkit
from exportkit.cache.walk import state_of
from exportkit.compat.transformers import CACHE_NAME, HAS_MASK_CONVERTER, returned_cache
from exportkit.patching import engine
from exportkit.patching.catalog import PATCHES
from exportkit.patching.engine import holding, unpatched
from exportkit.patching.patch import Patch, Replace, to
from models.tiny import tiny_model
from patches.support import case_of, step_inputs, traced

needs_converter = pytest.mark.skipif(not HAS_MASK_CONVERTER, reason="transformers has dropped it")

WITHOUT_ITS_PATCH = {
    "module-free-cache": (UserError, r"Constraints violated .*\['input_ids'\]\.size\(\)\[0\]"),
    "cache-pytree": (UserError, "to non-tensor type .*DynamicCache"),
    "any-length": (AssertionError, r"Guard failed: attention_mask\.size\(\)\[1\] >= 4"),
    "sliding-cache": (AssertionError, "Guard failed: .*layers_0_keys.* <= -7"),
    "linear-cache": (AssertionError, "the state was overwritten"),
    "legacy-cache-methods": (AttributeError, "DynamicCache.* no attribute '(from_legacy_cache|get_usable_length)'"),
    "legacy-model-methods": (AttributeError, "no attribute 'get_head_mask'"),
    "scripted-functions": (AssertionError, "the branch is hidden"),
    "mask-converter": (AssertionError, "Guard failed: padding.*embeddings.* > 0"),
    "vmap-masks": (AssertionError, "the graph uses vmap"),
    "rope-switch": (GuardOnDataDependentSymNode, "if seq_len > .*max_seq_len_cached"),
    "output-lengths": (AssertionError, "Guard failed: math.trunc"),
    "whole-blocks": (AssertionError, "Guard failed: input_ids.* % 8 != 0"),
    "expert-modules": (RuntimeError, "Couldn't swap Linear.weight"),
    "experts": (GuardOnDataDependentSymNode, "for expert_idx in expert_hit"),
    "scans": (AssertionError, "Guard failed: 16 >= input_ids"),
    "sparse-indexer": (AssertionError, r"Guard failed: min\(8, .* < 8"),
    "tile-grid": (GuardOnDataDependentSymNode, "IntTrueDiv"),
    "pixel-count": (AssertionError, "Guard failed: pixels"),
    "sound-windows": (GuardOnDataDependentSymNode, "cu_chunk_lens"),
    "strict-attributes": (AssertionError, "the write was lost"),
    "compression-groups": (AssertionError, "Guard failed: input_ids.* <= 3"),
    "two-stage-indexer": (AssertionError, "Guard failed: .* > 6"),
    "ngram-start": (AssertionError, "the first n-grams hold token 0"),
    "picture-grid": (GuardOnDataDependentSymNode, "Could not"),
}
COSTLY = (
    "output-lengths",
    "whole-blocks",
    "expert-modules",
    "tile-grid",
    "pixel-count",
    "sound-windows",
    "scans",
    "sparse-indexer",
    "linear-cache",
    "compression-groups",
    "two-stage-indexer",
)


@pytest.mark.parametrize("patch", slow_if(PATCHES, lambda patch: patch.name in COSTLY), ids=lambda patch: patch.name)
def test_each_case_needs_its_patch_and_passes_with_it(patch):
    if not patch.applies:
        pytest.skip(patch.otherwise)
    case = case_of(patch)
    with exportkit.patched():
        case()
    error, message = WITHOUT_ITS_PATCH[patch.name]
    with holding([other for other in PATCHES if other is not patch]), pytest.raises(error, match=message):
        case()


def snapshot():
    """Every attribute of transformers' modules and classes, every class's bases, and the registrations."""
    modules = [
        module for name, module in list(sys.modules.items()) if name.startswith(("transformers.", "torch.export"))
    ]
    classes = {
        each for module in modules for each in list(vars(module).values()) if type(each) in (type, type(DynamicCache))
    }
    found = {(owner, key): id(value) for owner in (*modules, *classes) for key, value in list(vars(owner).items())}
    found |= {(each, "bases"): each.__bases__ for each in (*classes, exportkit.TraceableCache)}
    tables = (_pytree.SUPPORTED_NODES, _pytree.SUPPORTED_SERIALIZED_TYPES, torch.fx._pytree.SUPPORTED_NODES)
    return found | {(index, key): id(value) for index, table in enumerate(tables) for key, value in table.items()}


@pytest.fixture
def stock():
    """Fails the test if it leaves anything changed."""
    tiny_model("llama")
    with exportkit.patched():  # imports the modules that patches name
        pass
    before = snapshot()
    yield before
    assert snapshot() == before


def test_nesting_and_decorating(stock):
    @exportkit.patched()
    def decorated():
        return snapshot()

    with exportkit.patched():
        assert decorated() == snapshot() != stock
        with unpatched():
            assert snapshot() == stock
        assert snapshot() != stock
    assert decorated() != stock


def test_an_exception_in_the_body(stock):
    with pytest.raises(ZeroDivisionError), exportkit.patched():
        raise ZeroDivisionError


def test_a_moved_target_names_the_versions_and_undoes_the_rest(stock):
    moved = Patch("moved", "", (Replace("transformers.cache_utils:DynamicCache.gone", to(None)),))
    with pytest.raises(exportkit.ExportError, match=f"gone.*transformers {transformers.__version__}.*torch 2"):
        holding([*PATCHES, moved]).__enter__()


def test_a_failure_halfway_through_patching(stock):
    broken = Patch("broken", "", (Replace("transformers.cache_utils:DynamicCache.update", lambda _: 1 / 0),))
    with pytest.raises(ZeroDivisionError):
        holding([*PATCHES, broken]).__enter__()


def test_two_threads_inside_at_once(stock):
    both_inside, first_left, still_patched = threading.Barrier(2, timeout=60), threading.Event(), []

    def second():
        with exportkit.patched():
            both_inside.wait()
            first_left.wait(60)
            still_patched.append(snapshot() != stock)

    thread = threading.Thread(target=second)
    thread.start()
    with exportkit.patched():
        both_inside.wait()
    first_left.set()
    with unpatched():  # waits for the other thread
        assert snapshot() == stock
    thread.join()
    assert still_patched == [True]


def test_a_worker_whose_parent_waits_inside_a_patched_block_is_told(out, monkeypatch):
    monkeypatch.setattr(engine, "_PATIENCE", 0.3)
    model = tiny_model("llama", num_hidden_layers=1)
    with ThreadPoolExecutor(1) as pool, exportkit.patched():
        with pytest.raises(exportkit.ExportError, match=r"Another thread has stayed inside `exportkit\.patched"):
            pool.submit(exportkit.export, model, out).result(timeout=120)
        assert DynamicCache in _pytree.SUPPORTED_NODES
    assert not out.exists()


def test_a_thread_waits_for_a_trace_however_long(monkeypatch):
    monkeypatch.setattr(engine, "_PATIENCE", 0.5)
    tracing, order = threading.Event(), []

    class Slow(torch.nn.Module):
        def forward(self, x):
            tracing.set()
            time.sleep(1.5)
            return x + 1

    def stock():
        assert tracing.wait(120)
        with unpatched():
            order.append("stock")

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(stock)
        with exportkit.patched():
            torch.export.export(Slow(), (torch.ones(2),))
            order.append("traced")
        waiting.result()
    assert order == ["traced", "stock"]


@pytest.mark.slow
def test_export_works_inside_a_patched_block(out):
    model = tiny_model("mistral", num_hidden_layers=1)
    with exportkit.patched():
        assert exportkit.export(model, out).report.passed


def test_importing_patches_nothing():
    script = """if True:
        from transformers import Cache, DynamicCache
        from torch.utils._pytree import SUPPORTED_NODES
        state = lambda: (dict(vars(DynamicCache)), Cache.__bases__, DynamicCache in SUPPORTED_NODES)
        before = state()
        from exportkit import *
        print(state() == before)"""
    assert run_python("-c", script).stdout == "True\n"


@needs_converter
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_masks_equal_the_stock_ones(dtype):
    from transformers.modeling_attn_mask_utils import AttentionMaskConverter

    def masks():
        for new, past, window in itertools.product((1, 2, 5), (0, 1, 4), (None, 1, 3, 20)):
            converter, padding = AttentionMaskConverter(True, window), torch.ones(2, past + new)
            padding[0, ::3] = 0
            yield AttentionMaskConverter._make_causal_mask((2, new), dtype, "cpu", past, window)
            yield converter.to_causal_4d(2, new, past + new, dtype)
            yield converter.to_4d(padding, new, dtype, past + new)

    expected = list(masks())
    with exportkit.patched():
        torch.testing.assert_close(list(masks()), expected, rtol=0, atol=0)


def test_a_users_program_takes_back_the_cache_that_it_returned():
    model = tiny_model("mistral", num_hidden_layers=2)
    inputs = step_inputs(model, 1, 12, 0)
    ids, cache = inputs["input_ids"], inputs[CACHE_NAME]
    with exportkit.patched(), torch.no_grad():
        program = traced(model).module()
        for index in range(12):
            step = {"input_ids": ids[:, index, None], "attention_mask": torch.ones(1, index + 1, dtype=torch.long)}
            output = program(**step, position_ids=torch.tensor([[index]]), **{CACHE_NAME: cache})
            cache = returned_cache(output)
    assert isinstance(cache, DynamicCache)
    assert cache.get_seq_length() == 12
    assert_close(output.logits[:, -1], model(ids).logits[:, -1])


def test_a_users_own_onnx_export_takes_and_returns_a_cache():
    model = tiny_model("llama", num_hidden_layers=1)
    example, inputs = step_inputs(model, 2, 3, 4), step_inputs(model, 1, 1, 6)
    with exportkit.patched():
        program = torch.onnx.export(model, (), kwargs=example, dynamic_shapes=exportkit.dynamic_shapes(example))
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    arrays = [*list(inputs.values())[:3], *state_of(inputs[CACHE_NAME]).values()]
    logits, keys, _ = session.run(
        None, {info.name: np.asarray(a) for info, a in zip(session.get_inputs(), arrays, strict=True)}
    )
    assert keys.shape == (1, 2, 7, 16)
    assert_close(logits, model(**copy.deepcopy(inputs)).logits)


def test_no_deprecated_spelling_of_the_cache_is_used(out, monkeypatch):
    said = []
    monkeypatch.setattr("logging.Logger.warning_once", lambda _, message, *rest: said.append(message))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lm = exportkit.load(exportkit.export(tiny_model("llama", num_hidden_layers=1), out).path)
        for name in ("cache", "past_key_values"):
            cache = getattr(lm(torch.tensor([[5, 6]])), name)
            assert getattr(lm(torch.tensor([[7]]), **{name: cache}), name).get_seq_length() == 3
            lm.generate(torch.tensor([[5, 6, 7, 8]]), max_new_tokens=2, **{name: cache})
    assert [text for text in (*said, *(str(each.message) for each in caught)) if "past_key_values" in text] == []
