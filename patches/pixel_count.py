"""A program that tells Idefics2's blank tiles from the others at one size does so at another."""

import torch
from transformers.models.idefics2.modeling_idefics2 import Idefics2Config, Idefics2Model

from exportkit.compat.tracer import keeping_module_stack
from exportkit.system.intercept import arguments_of

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = Idefics2Model(
    Idefics2Config(
        vision_config=SIZES | {"image_size": 32, "patch_size": 4},
        text_config=SIZES | {"model_type": "mistral", "num_key_value_heads": 1, "vocab_size": 8},
        perceiver_config={"hidden_size": 8, "resampler_depth": 1},
    )
)


class RealTiles(torch.nn.Module):
    def forward(self, pixels):
        with keeping_module_stack():
            return arguments_of(model.vision_model, lambda: model.get_image_features(pixels))["pixel_values"]


def tiles(height, width):
    return torch.tensor([1.0, 0.0, 2.0]).view(1, 3, 1, 1, 1).repeat(1, 1, 3, height, width)


def case():
    shapes = [dict.fromkeys((3, 4), torch.export.Dim.AUTO)]
    program = torch.export.export(RealTiles(), (tiles(16, 24),), dynamic_shapes=shapes).module()
    torch.testing.assert_close(program(tiles(28, 20)), tiles(28, 20)[0, ::2])
