"""What a whole model is asked. The sizes and counts are others than the trace saw."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from exportkit.compat.transformers import CACHE_NAME
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS
from exportkit.contract.spec import EncoderSpec
from exportkit.tasks.samples import Inputs, Row

Sampler = Callable[[tuple[Row, ...]], Inputs]

_NEW_TOKENS = 3
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
# Long and narrow pictures come to few tiles, and a picture is most of a check's time.
_WIDE, _TALL, _SMALL, _LARGE = (112, 500), (470, 100), (45, 61), (380, 700)


@dataclass(frozen=True)
class WholeScenario:
    name: str
    rows: tuple[Row, ...]
    way: Literal["generate", "call", "second turn", "without a mask"] = "generate"
    beams: int = 1

    def _generate(self, model: Any, inputs: Inputs) -> None:
        lengths = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
        model.generate(**inputs, **_GREEDY | lengths | {"num_beams": self.beams})

    def play(self, model: Any, sample: Sampler, spec: EncoderSpec, first_turn: Callable[[Inputs], Any] | None) -> None:
        """`first_turn` fills a cache. Eager has none, and takes the whole conversation at once."""
        inputs = sample(self.rows)
        if self.way == "call":
            tensors = {name: each for name, each in inputs.items() if isinstance(each, torch.Tensor)}
            ids = torch.arange(3, 7).repeat(len(self.rows), 1)
            model(**({"decoder_input_ids": ids} if spec.feeds == "cross-attention" else {"use_cache": True}) | tensors)
        elif self.way == "without a mask" and not spec.needs_mask:
            self._generate(model, {name: each for name, each in inputs.items() if name != ATTENTION_MASK})
        elif self.way == "second turn" and first_turn:
            (row,) = self.rows
            start = _common_start(sample((Row(row.words, row.pictures[:1]),)), inputs, spec)
            self._generate(model, inputs | ({CACHE_NAME: first_turn(start)} if start else {}))
        else:
            self._generate(model, inputs)


def _common_start(first: Inputs, both: Inputs, spec: EncoderSpec) -> Inputs | None:
    """The inputs for one picture, cut after it, if the prompt for two begins with those very tokens."""
    ids = first[INPUT_IDS]
    end = int((ids[0] == spec.placeholder).nonzero()[-1]) + 2
    if not ids[:, :end].equal(both[INPUT_IDS][:, :end]):
        return None
    return {name: each[:, :end] if getattr(each, "shape", None) == ids.shape else each for name, each in first.items()}


_BY_KIND: Mapping[tuple[str, str | None], tuple[WholeScenario, ...]] = {
    ("image", "prompt"): (
        WholeScenario("picture", (Row(6, (_LARGE,)),)),
        WholeScenario("pictures-uneven", (Row(3, (_TALL, _SMALL)), Row(11), Row(17, (_WIDE,)))),
        WholeScenario("pictures-beams", (Row(12, (_WIDE,)), Row(2, (_TALL,))), beams=2),
        WholeScenario("picture-call", (Row(1, (_TALL,)),), "call"),
        WholeScenario("picture-second-turn", (Row(8, (_WIDE, _TALL)),), "second turn"),
    ),
    ("image", "cross-attention"): (
        WholeScenario("picture", (Row(6, (_LARGE,)),)),
        WholeScenario("pictures-beams", (Row(12, (_WIDE,)), Row(2, (_TALL,)), Row(5, (_SMALL,))), beams=2),
        WholeScenario("pictures-unmasked", (Row(4, (_SMALL,)), Row(9, (_WIDE,))), "without a mask"),
        WholeScenario("picture-call", (Row(1, (_TALL,)), Row(8, (_WIDE,))), "call"),
    ),
    **dict.fromkeys(
        (("audio", "prompt"), ("audio", "cross-attention")),
        (
            WholeScenario("sound", (Row(6, seconds=33.7),), "without a mask"),
            WholeScenario("sounds-padded", (Row(3, seconds=0.6), Row(11, seconds=5.2), Row(7, seconds=1.7))),
            WholeScenario("sounds-unmasked", (Row(4, seconds=2.1), Row(9, seconds=0.7)), "without a mask"),
            WholeScenario("sounds-beams", (Row(12, seconds=3.4), Row(2, seconds=1.1)), beams=2),
            WholeScenario("sound-call", (Row(1, seconds=2.5),), "call"),
        ),
    ),
    ("text", "cross-attention"): (
        WholeScenario("source", (Row(6),)),
        WholeScenario("sources-unmasked", (Row(9), Row(4)), "without a mask"),
        WholeScenario("source-short", (Row(1),)),
        WholeScenario("source-long", (Row(120), Row(70))),
        WholeScenario("sources-padded", (Row(2), Row(19), Row(8), Row(11))),
        WholeScenario("sources-beams", (Row(12), Row(3)), beams=2),
        WholeScenario("sources-call", (Row(4), Row(10)), "call"),
    ),
}
# For a processor that takes no row without a picture, or only one picture in a row, and a model of few positions.
_PLAINER = {
    "pictures-uneven": ((Row(3, (_TALL, _SMALL)), Row(17, (_WIDE,))), (Row(3, (_SMALL,)), Row(17, (_WIDE,)))),
    "sound": ((Row(6, seconds=11.3),),),
    "source-long": ((Row(60), Row(30)), (Row(25), Row(10))),
}


def whole_scenarios(spec: EncoderSpec) -> tuple[WholeScenario, ...]:
    return _BY_KIND[spec.modality, spec.feeds]


def plainer_rows(scenario: WholeScenario) -> tuple[tuple[Row, ...], ...]:
    return _PLAINER.get(scenario.name, ())
