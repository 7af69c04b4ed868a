"""Work out what the inputs and outputs of another tool's graph mean."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from exportkit.contract.state import ROLE_IN_OTHER_GRAPHS, state_key
from exportkit.errors import InputError
from exportkit.runtime.graph_file import Declared, read_graph
from exportkit.targets import group_query_attention as gqa

TOKEN_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "use_cache_branch")
KEEP_INPUTS = ("num_logits_to_keep", "logits_to_keep")
_ROLE = "|".join(ROLE_IN_OTHER_GRAPHS)
_STATE = re.compile(  # such as past_key_values.3.key, past_conv.3 or cache.layers.3.conv_states.1
    rf"(?:past_key_values|past_states|past|present|cache)(?:_(?P<role_first>{_ROLE}))?(?:\.layers)?"
    rf"\.(?P<layer>\d+)(?:\.(?P<role_last>{_ROLE})(?:_state)?s?(?:\.(?P<index>\d+))?)?"
)
_OUR_STATE = re.compile(r"(?:past_key_values|present)\.(?P<layer>\d+)\.(?P<name>\w+)")  # as FlatDecoder names any
_PREFERRED = ("model.onnx", "decoder_model_merged.onnx")
_PAIR = ("prefill.onnx", "decode.onnx")


def meaning(name: str) -> str | None:
    """A tensor's standard name, or for a state its Slot.key."""
    name = name.removeprefix("input.").removeprefix("output.")
    if name in (*TOKEN_INPUTS, *KEEP_INPUTS, "logits", "last_hidden_state"):
        return name
    parts = _STATE.fullmatch(name)
    word = parts and (parts["role_first"] or parts["role_last"])
    if not parts or not word:
        ours = _OUR_STATE.fullmatch(name)
        return state_key(ours["layer"], ours["name"]) if ours else None
    suffix = f"_{parts['index']}" if int(parts["index"] or 0) else ""
    return state_key(parts["layer"], ROLE_IN_OTHER_GRAPHS[word].name + suffix)


@dataclass(frozen=True)
class Interface:
    """One graph's inputs and outputs, by meaning."""

    path: Path
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    packs_rows: bool  # its attention writes new keys over a row's trailing padding

    @classmethod
    def of(cls, path: Path) -> Interface:
        graph = read_graph(path).graph
        constants = {tensor.name for tensor in graph.initializer}
        given = [info for info in graph.input if info.name not in constants]
        inputs, outputs = (
            {key: Declared.of(info) for info in infos if (key := meaning(info.name))} for infos in (given, graph.output)
        )
        problems = []
        if unknown := [info.name for info in given if not meaning(info.name)]:
            problems.append(f"inputs that exportkit does not understand: {_listed(unknown)}")
        needed = ((_tokens(inputs), inputs), ("logits", outputs))
        if missing := [name for name, ports in needed if name not in ports]:
            problems.append(f"no {' or '.join(missing)}")
        if unpaired := [port.name for key, port in inputs.items() if key[0].isdigit() and key not in outputs]:
            others = [info.name for info in graph.output if not meaning(info.name)]
            problems.append(
                f"no output for {_listed(unpaired)}" + (f", and unknown outputs {_listed(others)}" if others else "")
            )
        if problems:
            raise InputError(
                f"{path} can't be driven. It has {'; '.join(problems)}. Rename them as docs/format.md shows."
            )
        attention = [node for node in graph.node if node.op_type == gqa.OP_TYPE]
        has_bias = any(gqa.input_at(node.input, gqa.Input.ATTENTION_BIAS) for node in attention)
        return cls(path, inputs, outputs, packs_rows=bool(attention) and not has_bias)

    @property
    def tokens(self) -> Declared:
        return self.inputs[_tokens(self.inputs)]


def _tokens(inputs: dict[str, Declared]) -> str:
    return "inputs_embeds" if "inputs_embeds" in inputs else "input_ids"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def graphs_at(path: Path) -> tuple[Path, Path]:
    """The graph for an empty past and the graph for the rest. Most tools write one that does both."""
    folder = path if path.is_dir() else path.parent
    if all((folder / name).is_file() for name in _PAIR) and (path.is_dir() or path.name in _PAIR):
        return folder / _PAIR[0], folder / _PAIR[1]
    if not path.is_dir():
        return path, path
    files = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
    chosen = [file for name in _PREFERRED for file in files if file.name == name][:1] or files
    if len(chosen) != 1:
        names = _listed([file.name for file in files])
        raise InputError(f"{path} holds several graphs ({names}). Pass the .onnx file to check.")
    return chosen[0], chosen[0]
