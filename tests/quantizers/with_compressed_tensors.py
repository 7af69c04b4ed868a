"""compressed-tensors compresses and saves the model, and then decompresses it.

Its observers are in llm-compressor, so each block's range is measured here.
"""

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from helpers import save_checkpoint
from saving import run, small


def calibrate(layer, args):
    weight = layer.weight.data
    if args.actorder == "group":
        layer.weight_g_idx.data = (torch.randperm(weight.shape[1]) // args.group_size).int()
        weight = weight[:, layer.weight_g_idx.argsort()]
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    block = weight.shape if args.strategy == "tensor" else (height, width)
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (1, -1)
    )
    options = {}
    if args.strategy == "tensor_group":
        layer.weight_global_scale.data = options["global_scale"] = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, args, **options)
    layer.weight_scale.data = scales.view(layer.weight_scale.shape)
    layer.weight_zero_point.data = zeros.view(layer.weight_scale.shape)


def write(folder, groups, model_type="llama", format=None, **settings):
    model = small(model_type)
    config = QuantizationConfig(config_groups=groups, **{"ignore": ["lm_head"]} | settings)
    apply_quantization_config(model, config)
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if name in ("input_scale", "input_global_scale", "k_scale", "v_scale"):
                parameter.data.fill_(1)
        if hasattr(layer, "weight_scale"):
            calibrate(layer, layer.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    save_checkpoint(model, folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for layer in model.modules():
        layer.quantization_enabled = False  # of activations
    return model.float()


run(write)
