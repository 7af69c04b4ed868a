"""Private names of torch and transformers stand in compat/ alone, and each is still there."""

import ast
import inspect
import pkgutil
import re

import pytest
from helpers import ROOT

from exportkit.compat import transformers as probes

SOURCE = ROOT / "exportkit"
COMPAT = sorted((SOURCE / "compat").glob("*.py"))
PRIVATE = re.compile(r"_[A-Za-z]\w*")
ALWAYS, V5, SINCE_4_57, ONLY_4_47 = True, probes.IS_V5, probes.CACHE_HAS_LAYERS, probes.CACHE_IS_MODULE
WHOLE = probes.SPLITS_WHOLE_MODELS

# Where each name is defined or set, as a module or `module:object`, and whether the installed versions should have it.
HOMES = {
    "_apply _buffers _forward_hooks _forward_hooks_with_kwargs _forward_pre_hooks _forward_pre_hooks_with_kwargs "
    "_modules _non_persistent_buffers_set _parameters": ("torch.nn:Module", ALWAYS),
    "_load_from_state_dict _load_state_dict_post_hooks _load_state_dict_pre_hooks": ("torch.nn:Module", ALWAYS),
    "_load_state_dict_into_model": ("transformers.modeling_utils", ONLY_4_47),
    "_C _check _dispatch _dynamo _higher_order_ops _library _ops": ("torch", ALWAYS),
    "_disabled_torch_function_impl _get_tracing_state _set_tracing_state": ("torch:_C", ALWAYS),
    "_get_trace_graph": ("torch.jit", ALWAYS),
    "_pytree _sympy": ("torch.utils", ALWAYS),
    "_config": ("torch.fx.experimental", ALWAYS),
    "_base _make_wrapper_subclass _version": ("torch:Tensor", ALWAYS),
    "_assert_scalar _unsafe_view": ("torch.ops:aten", ALWAYS),
    "_orig_mod": ("torch._dynamo.eval_frame:OptimizedModule", ALWAYS),
    "_SerializeNodeDef": ("torch.utils._pytree", ALWAYS),
    "_can_decompose _op_dk _schema": ("torch._ops:OpOverload", ALWAYS),
    "_expr": ("torch.fx.experimental.sym_node:SymNode", ALWAYS),
    "_maybe_evaluate_static _set_replacement": ("torch.fx.experimental.symbolic_shapes:ShapeEnv", ALWAYS),
    "_guards_code": ("torch.export:ExportedProgram", ALWAYS),
    "_trace": ("torch.export", ALWAYS),
    "_get_range_constraints": ("torch.export._trace", ALWAYS),
    "_reshape_view_helper": ("torch._refs", ALWAYS),
    "_get_candidate_generator _get_logits_processor _update_model_kwargs_for_generation _validate_model_kwargs": (
        "transformers:GenerationMixin",
        ALWAYS,
    ),
    "_pad_token_tensor _sample": ("transformers:GenerationMixin", ALWAYS),
    "_prefill": ("transformers:GenerationMixin", V5),
    "_global_forward_hooks _global_forward_pre_hooks": ("torch.nn.modules.module", ALWAYS),
    "_view_unbacked_meta": ("torch._subclasses.fake_impls", ALWAYS),
    "_prepare_position_ids_for_generation": ("transformers:GenerationMixin", WHOLE),
    "_create_global_aggregates _make_global_fixed_block_ids _split_into_blocks": (
        "transformers.models.longt5.modeling_longt5",
        WHOLE,
    ),
    "_cast_classifier": ("transformers.models.nllb_moe.modeling_nllb_moe:NllbMoeTop2Router", WHOLE),
    "_get_feat_extract_output_lengths": ("transformers:MoonshinePreTrainedModel", WHOLE),
    "_is_stateful": ("transformers:GenerationMixin", not V5),
    "_from_model_config": ("transformers:GenerationConfig", ALWAYS),
    "_attn_implementation _attn_implementation_internal _commit_hash _name_or_path": (
        "transformers:PretrainedConfig",
        ALWAYS,
    ),
    "_decode_special_floats _experts_implementation": ("transformers:PretrainedConfig", V5),
    "_initialize_missing_keys _is_hf_initialized": ("transformers:PreTrainedModel", V5),
    "_tied_weights_keys": ("transformers:PreTrainedModel", ALWAYS),
    "_post_init_done": ("transformers:PretrainedConfig", V5),
    "_get_default_generation_params": ("transformers:GenerationConfig", V5),
    "_assert_async": ("torch.ops:aten", ALWAYS),
    "_torchdynamo_inline": ("torch.jit._script:_script_impl", ALWAYS),
    "_supports_cache_class": ("transformers:PreTrainedModel", ONLY_4_47),
    "_seen_tokens": ("transformers:DynamicCache", ONLY_4_47),
    "_sliding_window_tensor": ("transformers.cache_utils:DynamicSlidingWindowLayer", V5),
    "_is_user_defined": ("transformers:GenerationMixin", V5),
    "_ignore_causal_mask_sdpa _make_causal_mask": (
        "transformers.modeling_attn_mask_utils:AttentionMaskConverter",
        probes.HAS_MASK_CONVERTER,
    ),
    "_vmap_expansion_sdpa": ("transformers.masking_utils", V5),
    "_vmap_for_bhqkv": ("transformers.masking_utils", SINCE_4_57 and not V5),
}
HOME_OF = {name: home for names, home in HOMES.items() for name in names.split()}
PYTHONS_OWN = {"_replace", "_fields", "_asdict", "_getframe", "_current_frames"}


def parsed(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def defined_in(nodes):
    """The names that this code gives to its own classes, functions, fields and attributes of `self`."""
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return names | {node.attr for node in stores if getattr(node.value, "id", "") == "self"}


def private_names(nodes, in_any_string=False):
    """Those in imports, attributes, and strings that look an attribute up."""
    words = []
    for node in nodes:
        if isinstance(node, ast.Attribute):
            words.append(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom) and getattr(node, "module", "") != "__future__":
            words += [getattr(node, "module", None) or "", *(each.name for each in node.names)]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "Replace"):
            words += [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
        elif in_any_string and isinstance(node, ast.Constant) and " " not in str(node.value):
            words.append(node.value)
    return {part for word in words for part in re.split(r"[.:]", str(word)) if PRIVATE.fullmatch(part)}


def test_no_other_package_uses_a_private_name():
    others = {path: parsed(path) for path in SOURCE.rglob("*.py") if path not in COMPAT}
    ours = PYTHONS_OWN.union(*map(defined_in, others.values()))
    used = {str(path.relative_to(SOURCE)): private_names(nodes) - ours for path, nodes in others.items()}
    assert {path: names for path, names in used.items() if names} == {}


def test_the_search_sees_each_way_to_reach_a_name():
    code = "from torch.utils import _a; import torch._b.c; x._c; getattr(x, '_d'); Replace(f'{m}:C._e', f)"
    assert private_names(ast.walk(ast.parse(code))) == {"_a", "_b", "_c", "_d", "_e"}


def test_each_private_name_has_a_home_here():
    used = set().union(*(private_names(parsed(path), in_any_string=True) for path in COMPAT))
    assert (used - PYTHONS_OWN) | {"_apply", "_is_stateful"} == set(HOME_OF)


@pytest.mark.parametrize("name", [name for name, (_, is_expected) in HOME_OF.items() if is_expected])
def test_a_private_name_is_still_there(name):
    place = HOME_OF[name][0]
    home = pkgutil.resolve_name(place)
    if inspect.isclass(home) or inspect.isfunction(home):
        assert hasattr(home, name) or re.search(rf"[.\"]{name}\b", inspect.getsource(home))
    else:
        assert hasattr(home, name) or pkgutil.resolve_name(f"{place}.{name}")
