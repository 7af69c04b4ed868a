"""With strict=True, an attribute that is written after a subgraph has its new value."""

import torch


class Holder:
    pass


class Model(torch.nn.Module):
    def forward(self, x):
        holder = Holder()
        vars(holder).update(state=x)
        holder.state = holder.state + torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return holder.state


def case():
    x = torch.ones(2)
    program = torch.export.export(Model(), (x,), strict=True)
    assert program.module()(x).equal(x + x.sin()), "the write was lost"
