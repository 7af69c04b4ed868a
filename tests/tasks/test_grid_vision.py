"""Vision encoders that read a picture's grid: one graph is right for every size of picture."""

import pytest
import torch
from helpers import assert_close

import exportkit
from exportkit.errors import InputError
from exportkit.tasks.samples import Row, sample
from models.vision import tiny_vision_model

pytestmark = pytest.mark.slow
pytest.importorskip("torchvision")
pytest.importorskip("transformers.vision_utils")

SIZES = ((4, 4), (32, 32), (20, 600), (600, 20), (96, 96), (64, 128), (250, 130), (700, 1000))


# By turn: a varying number of windows, features for the decoder's layers, and a view of rows or columns of one patch.
@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl", "video_llama_3"])
def exported(request, tmp_path_factory):
    model, processor = tiny_vision_model(request.param)
    folder = tmp_path_factory.mktemp("grid") / request.param
    exportkit.export(model, folder, task="image-text-to-text", processor=processor, check=False)
    return model, processor, exportkit.load(folder)


@torch.no_grad()
def test_pictures_of_every_size_give_eagers_logits(exported):
    model, processor, loaded = exported
    for size in SIZES:
        inputs = sample(processor, "image", [Row(3, (size,))], has_prompt=True)
        assert_close(loaded(**inputs).logits, model(**inputs, use_cache=False).logits)


@pytest.mark.parametrize("factors", [(2, 0.5, 1), (1, 0.5, 1)], ids=["two frames", "too few patches"])
def test_the_graph_raises_on_a_grid_that_is_not_its_pictures(exported, factors):
    _, processor, loaded = exported
    runner, inputs = loaded.encoder_runner, sample(processor, "image", [Row(3, ((128, 128),))], has_prompt=True)
    inputs["image_grid_thw"] = (inputs["image_grid_thw"] * torch.tensor(factors)).long()
    with pytest.raises(InputError, match=r"The graph (asserts against|can't take) these inputs"):
        runner.run(runner.take(inputs))
