"""Faults to plant in an exported ONNX graph of three layers. Each is (plant, the layer at fault or None)."""

import shutil

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exportkit.contract.manifest import Digest, Manifest


class Surgeon:
    def __init__(self, model):
        self.graph = model.graph

    def nodes(self, op_type):
        return [node for node in self.graph.node if node.op_type == op_type]

    def attention(self, layer):
        return self.nodes("GroupQueryAttention")[layer]

    def constant(self, value, dtype):
        name = f"planted_constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add(self, op_type, *inputs, output=None, **attributes):
        output = output or f"planted_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def change_input(self, node, index, op_type, value, dtype=np.float32):
        node.input[index] = self.add(op_type, node.input[index], self.constant(value, dtype))

    def set(self, node, **attributes):
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in attributes.items())])

    def scale_weight(self, part, factor):
        (tensor,) = (each for each in self.graph.initializer if part in each.name)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name))

    def change_present(self, layer, index, make):
        """`make(true present)` gives the node type and inputs of what the graph returns instead."""
        node = self.attention(layer)
        name, node.output[index] = node.output[index], f"true_{node.output[index]}"
        self.add(*make(node.output[index]), output=name)


def swapped_presents(s):
    node = s.attention(1)
    node.output[1], node.output[2] = node.output[2], node.output[1]


def swapped_pasts(s):
    node = s.attention(1)
    node.input[3], node.input[4] = node.input[4], node.input[3]


def another_layers_past(s):
    s.attention(2).input[4] = s.attention(1).input[4]


def mask_ignored(s):
    for node in s.nodes("GroupQueryAttention"):
        node.input[10] = ""


def mask_ignored_in_one_layer(s):
    s.attention(1).input[10] = ""


def positions_shifted(s):
    (cast,) = (node for node in s.graph.node if node.op_type != "Shape" and "position_ids" in node.input)
    s.change_input(cast, 0, "Add", 1, np.int64)


def window_off_by_one(s):
    s.set(s.attention(1), local_window_size=5)


def window_of(size):
    """Give layer 0 this window. Its mask holds the model's own window too, so it is left out."""

    def plant(s):
        s.set(s.attention(0), local_window_size=size)
        s.attention(0).input[10] = ""

    return plant


def past_measured_by_its_tensor(s):
    """Right where a past is as long as its contents, which a shared buffer is not."""
    sizes = s.add("Shape", "past_key_values.0.key", start=2, end=3), s.add("Shape", "input_ids", start=1, end=2)
    excess = s.add("Sub", s.add("Add", *sizes), s.add("Shape", "attention_mask", start=1, end=2))
    factor = s.add("Add", s.add("Cast", excess, to=onnx.TensorProto.FLOAT), s.constant(1, np.float32))
    s.attention(0).input[0] = s.add("Mul", s.attention(0).input[0], factor)


def past_of_padding_alone(s):
    """Wrong where a row's past holds no token, as after the first chunk of a left-padded prompt."""
    new, axis = s.add("Shape", "input_ids", start=1, end=2), s.constant([1], np.int64)
    past = s.add("Slice", "attention_mask", s.constant([0], np.int64), s.add("Neg", new), axis)
    seen = s.add("ReduceSum", s.add("Cast", past, to=onnx.TensorProto.FLOAT), axis)
    has_past = s.add("Cast", s.add("Shape", past, start=1, end=2), to=onnx.TensorProto.BOOL)
    wrong = s.add("And", has_past, s.add("Equal", seen, s.constant(0, np.float32)))
    factor = s.add("Where", s.add("Unsqueeze", wrong, axis), s.constant(2, np.float32), s.constant(1, np.float32))
    s.attention(0).input[0] = s.add("Mul", s.attention(0).input[0], factor)


def mask_ignored_beyond(length):
    def plant(s):
        near = s.add("Less", s.add("Shape", "attention_mask", start=1, end=2), s.constant(length, np.int64))
        s.attention(0).input[10] = s.add("Where", near, s.attention(0).input[10], s.constant(0, np.float32))

    return plant


def use_the_flash_kernel(s):
    """No fault of the graph's: it lets a `web` graph reach the WebGPU kernel that lavapipe gets wrong."""
    for node in s.nodes("GroupQueryAttention"):
        s.set(node, smooth_softmax=0)
        node.input.pop()


def rows_reversed(s):
    bounds = [s.constant([value], np.int64) for value in (-1, -(2**31), 0, -1)]
    s.change_present(1, 2, lambda present: ("Slice", present, *bounds))


def rounded_present(s):
    s.change_present(2, 1, lambda present: ("Add", s.add("Sub", present, big := s.constant(4e4, np.float32)), big))


def norm(s, layer, which):
    return s.nodes("SkipSimplifiedLayerNormalization")[2 * layer - (which == "input")]


FAULTS = {
    "keys and values swapped on the way out": (swapped_presents, 1),
    "keys and values swapped on the way in": (swapped_pasts, 1),
    "another layer's past": (another_layers_past, 2),
    "a stale cache": (lambda s: s.change_present(1, 1, lambda _: ("Identity", "past_key_values.1.key")), 1),
    "the past zeroed": (lambda s: s.change_input(s.attention(0), 4, "Mul", 0), 0),
    "a wrong present with right logits": (
        lambda s: s.change_present(2, 2, lambda present: ("Mul", present, s.constant(1.002, np.float32))),
        2,
    ),
    "a rounded present": (rounded_present, 2),
    "the present's rows reversed": (rows_reversed, 1),
    "the mask ignored": (mask_ignored, 0),
    "the mask ignored in one layer": (mask_ignored_in_one_layer, 1),
    "every row rotated as row 0": (lambda s: [node.input.pop() for node in s.nodes("GroupQueryAttention")], 0),
    "positions shifted": (positions_shifted, 0),
    "a window off by one": (window_off_by_one, 1),
    "a wrong attention scale": (lambda s: s.set(s.attention(0), scale=0.26), 0),
    "a soft cap that the model lacks": (lambda s: s.set(s.attention(2), softcap=50.0), 2),
    "interleaved rotation": (lambda s: s.set(s.attention(1), rotary_interleaved=1), 1),
    "an MLP matrix off by 2%": (lambda s: s.scale_weight("layers.1.mlp.down_proj", 1.02), 1),
    "the last MLP matrix off by 2%": (lambda s: s.scale_weight("layers.2.mlp.down_proj", 1.02), 2),
    "a projection off by 2%": (lambda s: s.scale_weight("layers.2.self_attn.q_proj", 1.02), 2),
    "a wrong epsilon in the first norm": (lambda s: s.set(s.nodes("SimplifiedLayerNormalization")[0], epsilon=1e-5), 0),
    "a wrong epsilon before attention": (lambda s: s.set(norm(s, 1, "input"), epsilon=1e-2), 1),
    "a wrong epsilon before the MLP": (lambda s: s.set(norm(s, 1, "mlp"), epsilon=1e-2), 1),
    "a NaN": (lambda s: s.change_input(s.attention(1), 0, "Mul", np.nan), 1),
    "the head off by 2%": (lambda s: s.scale_weight("lm_head", 1.02), None),
}


def rewrite(folder, plant):
    """Plant a fault in an export, and keep its manifest true to the new files."""
    path = folder / "onnx" / "model.onnx"
    model = onnx.load(path)
    plant(Surgeon(model))
    onnx.save(model, path)
    manifest = Manifest.read(folder)
    manifest.graph_files["onnx/model.onnx"] = Digest.of(path)
    manifest.write(folder)
    return folder


def faulty_graph(folder, plant, tmp_path):
    """A lone .onnx file with the fault."""
    return shutil.copy(rewrite(shutil.copytree(folder, tmp_path / "faulty"), plant) / "onnx" / "model.onnx", tmp_path)
