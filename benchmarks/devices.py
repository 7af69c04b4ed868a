"""What it costs to be right on other devices: `verify`, and on the CPU, the graphs' provisions for WebGPU."""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnx

from benchmarks.peers import checkpoint
from benchmarks.support import EXPORT, SESSIONS, Loop, in_turns, measured, ours, rotating, summary
from exportkit.targets import group_query_attention as gqa

OPEN = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"


def without_provisions(folder, copy):
    """The same graph with neither the weightless sink nor the branch that WebGPU rejects."""
    path = shutil.copytree(folder, copy, copy_function=os.link) / "onnx" / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        if node.op_type == "If":
            total = onnx.helper.get_node_attr_value(node, "else_branch").node[0].input
            node.CopyFrom(onnx.helper.make_node("Identity", total, node.output))
        for attribute in node.attribute:
            if attribute.name == "smooth_softmax":
                attribute.i, node.input[gqa.Input.HEAD_SINK] = 0, ""
    path.unlink()
    onnx.save(model, path)
    return copy


def provisions(target, scratch):
    folders = {"as exported": ours("--target", target)}
    folders["without"] = without_provisions(folders["as exported"], scratch / target)
    loops = {name: [Loop(folder) for _ in range(SESSIONS)] for name, folder in folders.items()}
    results = {}
    for title, step, rounds in (("first of 1024", (1024, 0), 9), ("decode after 128", (1, 128, 4), 63)):
        sides = {name: rotating([partial(loop.seconds, *step) for loop in loops[name]]) for name in loops}
        results[f"{target}, {title}"] = summary(in_turns(sides, rounds), "without")
    return results


def run():
    with tempfile.TemporaryDirectory(dir=ours().parent) as scratch:
        measured([*EXPORT, checkpoint(), "-o", checked := Path(scratch, "checked")])
        commands = {
            "verify": [sys.executable, "-m", "exportkit", "verify", checked],
            "opening a session": [sys.executable, "-c", OPEN, checked / "onnx" / "model.onnx"],
        }
        sides = {name: lambda command=command: measured(command)[0] for name, command in commands.items()}
        results = {"verify": summary(in_turns(sides, 7), "opening a session")}
        return results | provisions("ort", Path(scratch)) | provisions("web", Path(scratch))
