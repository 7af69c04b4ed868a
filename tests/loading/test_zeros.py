"""A product with a placeholder is what torch would give."""

import math

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import linear

from exportkit.loading.files import stored_tensors
from exportkit.loading.zeros import Placeholders, QuickProducts


def test_a_quick_product_is_the_true_one(tmp_path):
    save_file({"weight": torch.ones(5, 4)}, path := tmp_path / "model.safetensors")
    zeros = Placeholders()
    weight, given = zeros.add(stored_tensors([path])["weight"]), torch.arange(24.0).view(2, 3, 4)
    given[0, 1, 2], given[1, 0, 0] = math.inf, math.nan
    real = torch.arange(20.0).view(5, 4)
    for arguments in [(given, weight), (given, weight, torch.arange(5.0)), (given[0, 0], weight, None), (given, real)]:
        with QuickProducts(zeros):
            quick = linear(*arguments)
        torch.testing.assert_close(quick, linear(*arguments), rtol=0, atol=0, equal_nan=True, check_stride=True)
    with QuickProducts(zeros), pytest.raises(RuntimeError, match="6x3 and 4x5"):
        linear(given[..., :3], weight)
