"""The files of an export have the signatures that the contract gives them."""

import onnx
import pytest

from exportkit.contract.manifest import Manifest


def declared(info):
    kind = info.type.tensor_type
    axes = tuple(axis.dim_param or axis.dim_value for axis in kind.shape.dim)
    return info.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name, axes


@pytest.mark.parametrize(
    "options", [{}, {"inputs_embeds": True, "hidden_states": True, "logits": "last", "dtype": "fp16"}], ids=str
)
def test_each_component_is_written_with_its_signature(options, exported):
    folder = exported(**options)[1]
    manifest = Manifest.read(folder)
    components = manifest.components
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.onnx")} == {
        manifest.file(each) for each in components
    }
    for component, signature in components.items():
        graph = onnx.load(folder / manifest.file(component), load_external_data=False).graph
        for infos, ports in ((graph.input, signature.inputs), (graph.output, signature.outputs)):
            assert list(map(declared, infos)) == [(port.name, port.dtype, port.axes) for port in ports]
