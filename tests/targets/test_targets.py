"""What the targets say of onnxruntime is so, and no other package goes by a target's name."""

import ast
import typing

from helpers import ROOT
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from exportkit.targets import TARGETS, Kernel, TargetName
from exportkit.targets import group_query_attention as gqa

SCHEMAS = {schema.name: schema for schema in get_all_operator_schema()}


def test_each_name_has_its_target():
    assert list(typing.get_args(TargetName)) == list(TARGETS)


def test_each_kernel_is_onnxruntimes():
    assert {op_type for kernel in Kernel for op_type in kernel.value} <= SCHEMAS.keys()


def test_attentions_inputs_are_where_its_schema_has_them():
    inputs = SCHEMAS[gqa.OP_TYPE].inputs
    assert [inputs[place].name for place in gqa.Input] == [place.name.lower() for place in gqa.Input]


def test_the_oldest_onnxruntime_follows_the_nodes():
    assert TARGETS["ort"].onnxruntime_for(["MatMul"]) == "1.23"
    assert TARGETS["ort"].onnxruntime_for(["MatMul", gqa.OP_TYPE]) == "1.32"
    assert TARGETS["web"].onnxruntime_for(["MatMul", gqa.OP_TYPE]) == "1.23"


def test_no_other_package_compares_a_targets_name():
    def compares_a_name(node):
        parts = ast.walk(node) if isinstance(node, ast.Compare | ast.Subscript | ast.MatchValue) else ()
        return any(isinstance(part, ast.Constant) and part.value in TARGETS for part in parts)

    files = (path for path in (ROOT / "exportkit").rglob("*.py") if path.parent.name != "targets")
    assert compares_a_name(ast.parse("options.target in ('web', 'ort')").body[0].value)
    assert [path.name for path in files if any(map(compares_a_name, ast.walk(ast.parse(path.read_bytes()))))] == []
