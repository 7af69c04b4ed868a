"""A helper that custom code has compiled with TorchScript, and that reshapes by its input's sizes."""

import torch


@torch.jit.script
def in_pairs(x: torch.Tensor) -> torch.Tensor:
    rows, _ = x.shape
    return x.reshape(rows, -1, 2).sum(-1)


class Pairs(torch.nn.Module):
    def forward(self, x):
        return in_pairs(x)


def case():
    program = torch.export.export(Pairs(), (torch.ones(3, 4),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert torch.equal(program.module()(torch.ones(5, 4)), torch.full((5, 2), 2.0))
