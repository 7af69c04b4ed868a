"""The one recurrence behind Mamba, gated delta rules and lightning attention, in a form that traces at any length.

    state = state * exp(decay)
    value = (value - key . state) * beta      only with beta
    state = state + key (x) value
    out   = query . state

query, key [B, S, H, K]; value [B, S, H, V]; decay [B, S, H, K or 1]; beta [B, S, H, 1]; state [B, H, K, V].
"""

from __future__ import annotations

from contextvars import ContextVar

import torch

from exportkit.compat.tracer import scan

Tensor = torch.Tensor

as_one_operator = ContextVar("as_one_operator", default=False)  # set while tracing for our own ONNX lowering


def _step(state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    query, key, value, decay, *beta = inputs
    state = state * decay.exp()[..., None]
    if beta:
        value = (value - (state * key[..., None]).sum(dim=-2)) * beta[0]
    state = state + key[..., None] * value[..., None, :]
    return state, (state * query[..., None]).sum(dim=-2)


def _loop(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = []
    for inputs in zip(*(each.unbind(1) for each in (query, key, value, decay, beta) if each is not None), strict=True):
        state, output = _step(state, list(inputs))
        outputs.append(output)
    return torch.stack(outputs, dim=1), state


def _indexed_loop(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor, has_beta: bool
) -> tuple[Tensor, Tensor]:
    """`_loop` in the Python that TorchScript compiles. An optional tensor would leave an `If` that ONNX rejects."""
    outputs = []
    for token in range(query.size(1)):
        state = state * decay[:, token].exp()[..., None]
        written = value[:, token]
        if has_beta:
            written = (written - (state * key[:, token, :, :, None]).sum(dim=-2)) * beta[:, token]
        state = state + key[:, token, :, :, None] * written[..., None, :]
        outputs.append((state * query[:, token, :, :, None]).sum(dim=-2))
    return torch.stack(outputs, dim=1), state


_operator = torch.library.custom_op("exportkit::linear_scan", _loop, mutates_args=())
_operator.register_fake(lambda q, k, value, g, b, state: (value.new_empty(value.shape), state.new_empty(state.shape)))


def linear_scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs [B, S, H, V] and the last state."""
    if state is None:
        state = value.new_zeros(key.shape[0], *key.shape[2:], value.shape[-1])
    if not torch.compiler.is_dynamo_compiling() and as_one_operator.get():  # Dynamo can't read a ContextVar
        return _operator(query, key, value, decay, beta, state)
    if torch.jit.is_tracing():  # it unrolls a Python loop, and keeps a compiled one
        compiled = torch.jit.script(_indexed_loop)
        return compiled(query, key, value, decay, decay if beta is None else beta, state, beta is not None)
    if not torch.compiler.is_exporting():
        return _loop(query, key, value, decay, beta, state)

    def step(state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        state, output = _step(state, inputs)
        return state.contiguous(), output

    inputs = [each.transpose(0, 1).contiguous() for each in (query, key, value, decay, beta) if each is not None]
    if torch.is_grad_enabled():  # torch can't derive a scan's backward pass at varying sizes, and torch.onnx would try
        state, inputs = state.detach(), [each.detach() for each in inputs]
    state, outputs = scan(step, state.contiguous(), inputs)
    return outputs.transpose(0, 1), state
