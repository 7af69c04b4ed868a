"""A program leaves its caller's convolution state as it was."""

import torch

from models.tiny import tiny_model
from patches.support import step_inputs, traced

model = tiny_model("lfm2")


def case():
    inputs = step_inputs(model, 2, 5, 6)
    state = inputs["cache"].layers[0].conv_states[0]
    before = state.clone()
    with torch.no_grad():
        traced(model).module()(**inputs)
    assert torch.equal(state, before), "the state was overwritten"
