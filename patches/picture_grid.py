"""A vision encoder traced with one picture's grid is right for other grids, with other numbers of windows."""

import torch
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

from exportkit.patching.engine import unpatched

sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "num_heads": 2, "patch_size": 2}
config = Qwen2_5_VLVisionConfig(
    **sizes, depth=1, window_size=8, fullatt_block_indexes=[], initializer_range=0.3, attn_implementation="eager"
)
model = Qwen2_5_VisionTransformerPretrainedModel(config).eval()


def picture(height, width):
    return torch.randn(height * width, 24), torch.tensor([[1, height, width]])


@torch.no_grad()
def case():
    program = torch.export.export(model, picture(4, 6), dynamic_shapes=({0: torch.export.Dim.AUTO}, None)).module()
    for inputs in (picture(10, 14), picture(2, 8)):
        with unpatched():
            expected = model(*inputs).pooler_output
        torch.testing.assert_close(program(*inputs).pooler_output, expected, rtol=1e-4, atol=1e-4)
