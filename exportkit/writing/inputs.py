"""Of the inputs that a processor gives, a graph declares those that it reads."""

from __future__ import annotations

from dataclasses import replace

from exportkit.contract.signature import DECODER, EMBED_TOKENS, INPUT_IDS
from exportkit.lowering.graph import Graph, ancestors, reads


def keep_inputs_in_use(graph: Graph) -> None:
    spec, components = graph.spec, graph.components
    if spec.encoder is None:
        return
    outputs = graph.output_names if graph.is_encoder else components[DECODER].output_names
    read = {value.name for node in ancestors(map(graph.output, outputs)) for value in reads(node)}
    if graph.is_encoder:
        inputs = tuple(port for port in spec.encoder.inputs if port.name in read)
        ignored = (*spec.encoder.ignored, *(port.name for port in spec.encoder.inputs if port.name not in read))
        graph.spec = replace(spec, encoder=replace(spec.encoder, inputs=inputs, ignored=ignored))
        return
    # Beside its embeddings, a decoder may read the ids: for tables in its layers, or to find the placeholders.
    ids = components[EMBED_TOKENS].inputs if EMBED_TOKENS in components and INPUT_IDS in read else ()
    graph.spec = replace(spec, extra_inputs=(*(port for port in spec.extra_inputs if port.name in read), *ids))
