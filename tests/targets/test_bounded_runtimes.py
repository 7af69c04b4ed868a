"""Bounded caches in other runtimes, with the examples of their pages."""

import pytest
import torch
from elsewhere import Raised, assert_steps_like_eager, stepping
from helpers import examples
from sized import logits_after

import exportkit
from models.tiny import tiny_model

pytestmark = pytest.mark.interop
LENGTH = 128
PORTABLE = dict(zip(("openvino", "tract"), examples("docs/portable.md"), strict=False))
PT2 = dict(zip(("core", "inductor", "executorch"), examples("docs/pt2.md"), strict=True))
STOPS = {"tract": (EOFError, None), "core": (Raised, "room in its static cache"), "executorch": (Raised, "execute")}


class Static:
    """A runner for `logits_after`. Its states start as NaN."""

    def __init__(self, stepper):
        self.stepper = stepper

    def empty(self, batch):
        return [each.fill_(torch.nan) for each in self.stepper.empty(batch)]

    def __call__(self, ids, mask, positions, past):
        padded = torch.nn.functional.pad(mask, (0, LENGTH - mask.shape[1]))
        return self.stepper(ids, padded, positions, [*past, torch.tensor([mask.shape[1] - ids.shape[1]])])


def assert_stops_at_the_end(runner, runtime):
    assert logits_after(runner, 1, [LENGTH - 1, 1]).isfinite().all()
    if runtime == "openvino":  # it reads zeros outside a tensor
        assert logits_after(runner, 1, [LENGTH, 1])[-1].isnan().all()
        return
    error, message = STOPS[runtime]
    with pytest.raises(error, match=message):
        logits_after(runner, 1, [LENGTH, 1])


@pytest.mark.parametrize("runtime", PORTABLE)
def test_a_static_graph_steps_like_eager(runtime, exported, tmp_path):
    model, folder = exported("mistral", target="portable", cache="static", max_length=LENGTH)
    code = PORTABLE[runtime].replace("out/smollm2-portable", folder.as_posix())
    code = "\n".join(line for line in code.splitlines() if "set_input_fact" not in line)
    with stepping(code, folder, tmp_path, runtime) as stepper:
        assert_steps_like_eager(Static(stepper), model)
        assert_stops_at_the_end(Static(stepper), runtime)


@pytest.mark.parametrize("runtime", PORTABLE)
def test_a_window_graph_steps_like_eager(runtime, exported, tmp_path):
    model, folder = exported("mistral", target="portable", cache="window")
    with stepping(
        PORTABLE[runtime].replace("out/smollm2-portable", folder.as_posix()), folder, tmp_path, runtime
    ) as runner:
        assert_steps_like_eager(runner, model)


@pytest.mark.parametrize("runtime", ["core", "executorch"])
def test_a_static_program_steps_like_eager(runtime, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    folder = exportkit.export(
        model, tmp_path / "out", format="pt2", cache="static", max_length=LENGTH, check=False
    ).path
    code = PT2[runtime].replace("out/smollm2-pt2", folder.as_posix())
    with stepping(code, folder, tmp_path, "executorch" if runtime == "executorch" else None) as stepper:
        assert_steps_like_eager(Static(stepper), model)
        assert_stops_at_the_end(Static(stepper), runtime)
