"""AutoGPTQ's quantizer finds the codes, and its layer packs and runs them."""

import torch
from saving import bare_package, projections, run, save_with, small

bare_package("auto_gptq")
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear  # noqa: E402
from auto_gptq.quantization import Quantizer  # noqa: E402


def write(folder, bits, group_size, sym=True, desc_act=False, model_type="llama"):
    model, layers = small(model_type), {}
    for path, plain in projections(model).items():
        weight = plain.weight.data if isinstance(plain, torch.nn.Linear) else plain.weight.data.T
        layer = QuantLinear(bits, group_size, weight.shape[1], weight.shape[0], bias=plain.bias is not None)
        groups = layer.g_idx[torch.randperm(weight.shape[1])] if desc_act else layer.g_idx
        scales, zeros = [], []
        for group in groups.unique():
            quantizer = Quantizer()
            quantizer.configure(bits, perchannel=True, sym=sym)
            quantizer.find_params(weight[:, groups == group], weight=True)
            weight[:, groups == group] = quantizer.quantize(weight[:, groups == group])
            scales.append(quantizer.scale)
            zeros.append(quantizer.zero)
        layer.pack(plain.requires_grad_(False), torch.cat(scales, 1), torch.cat(zeros, 1), groups)
        layers[path] = layer
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    save_with(model, layers, folder, settings)
    for path, layer in layers.items():
        model.set_submodule(path, layer)
    return model


run(write)
