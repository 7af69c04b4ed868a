"""The tiny vision-language models work with their processors, and look at the picture."""

import pytest
import torch
import transformers

from exportkit.tasks.samples import Row, sample
from models.vision import Unbuilt, recipe, tiny_vision_model, vision_types

FIRST = ("llava", "blip-2")  # Pillow is enough for their processors
NO_PROMPT = ("pix2struct", "pp_formulanet", "vision-encoder-decoder")
TYPES = [
    pytest.param(name, marks=[] if name in FIRST else pytest.mark.slow)
    for name in vision_types()
    if "unbuilt" not in recipe(name)
]


def first_logits(model, inputs):
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, **settings).logits[0]


@pytest.mark.parametrize("model_type", TYPES)
def test_a_saved_processor_gives_pictures_that_the_model_looks_at(model_type, tmp_path):
    model, processor = tiny_vision_model(model_type)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    rows = [Row(9, ((90, 200), (64, 48))), Row(2, ((300, 120),))]
    inputs, other = (sample(processor, "image", rows, model_type not in NO_PROMPT, seed) for seed in (0, 1))
    repainted = inputs | {
        name: each for name, each in other.items() if torch.is_tensor(each) and each.is_floating_point()
    }

    change = (first_logits(model, inputs) - first_logits(model, repainted)).abs().amax(-1)

    assert len(change) == len(rows)
    if model_type == "kosmos-2.5":  # its processor marks the picture's places as if no row were padded on the left
        change = change[:1]
    assert (change > 1e-3).all()


def test_a_type_without_a_tiny_model_says_why():
    with pytest.raises(Unbuilt, match="needs timm"):
        tiny_vision_model("gemma3n")
