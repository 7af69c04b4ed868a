"""A program traced for one size of picture chooses the grid of tiles, and cuts its margins, for any other."""

import torch
from transformers.models.llava_next import modeling_llava_next as llava_next

from exportkit.patching.engine import unpatched

GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]


class Tiling(torch.nn.Module):
    def forward(self, size, features):
        grid = llava_next.get_anyres_image_grid_shape(size, GRIDS, 336)
        count = llava_next.image_size_to_num_patches(size, GRIDS, 336)
        return *grid, count, llava_next.unpad_image(features, size)


def case():
    features = torch.arange(48.0 * 72).view(1, 48, 72)
    program = torch.export.export(Tiling(), (torch.tensor([400, 500]), features)).module()
    for size in torch.randint(150, 1400, (40, 2), generator=torch.Generator().manual_seed(0)):
        with unpatched():
            expected = Tiling()(size, features)
        torch.testing.assert_close(program(size, features), expected)
