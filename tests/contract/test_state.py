"""Layouts and roles."""

import copy

import numpy as np
import pytest
import torch

from exportkit.contract import state
from exportkit.contract.port import Port
from exportkit.contract.state import Slot, role_of


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_growing_state_is_cut_along_its_own_axis(arange):
    layout, buffer = Slot(0, "key", (2, None, 3)).layout, arange(30).reshape(1, 2, 5, 3)
    assert layout.sized(1, 5) == buffer.shape
    assert layout.filled(buffer, 2).tolist() == buffer[:, :, :2].tolist()
    assert layout.newest(buffer, 2).tolist() == buffer[:, :, 3:].tolist()
    assert layout.filled(buffer, 0).shape == layout.sized(1, 0)


def test_a_fixed_state_is_whole_at_every_length():
    layout, buffer = Slot(0, "conv_state", (2, 3)).layout, torch.ones(1, 2, 3)
    assert layout.sized(1, 0) == layout.sized(1, 9) == buffer.shape
    assert layout.filled(buffer, 1) is layout.newest(buffer, 1) is buffer
    assert not layout.can_crop


def test_a_grouped_state_has_an_entry_for_each_group_begun():
    layout = Slot(0, "compressed_state_indexer", (None, 3), group=4).layout
    assert [layout.sized(2, length)[1] for length in (0, 1, 4, 5, 8)] == [0, 1, 1, 2, 2]
    assert layout.filled(torch.ones(2, 9, 3), 5).shape == layout.sized(2, 5)
    port = Port("past", "float32", layout.sized("batch", "tokens"))
    assert port.axes == ("batch", "tokens_by_4", 3)
    assert copy.deepcopy(port).shape({"batch": 2, "tokens": 5}) == (2, 2, 3)
    assert (layout.sequence_axis, layout.can_crop) == (None, False)


@pytest.mark.parametrize(
    ("name", "role", "suffix"),
    [
        ("key", state.KEY, ""),
        ("conv_state_1", state.CONVOLUTION, "1"),
        ("compressed_state_indexer", state.COMPRESSED, "indexer"),
        ("key_scale", state.UNKNOWN, "key_scale"),
    ],
)
def test_a_name_gives_the_role(name, role, suffix):
    slot = Slot(3, name, (2,))
    assert (slot.role, role_of(slot.key), slot.suffix) == (role, role, suffix)
