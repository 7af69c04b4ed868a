"""AutoAWQ's layers pack the codes. It dequantizes gemm on a CPU, and gemv is packed from the same codes."""

from saving import bare_package, projections, run, save_with, small

bare_package("awq")
from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV  # noqa: E402
from awq.utils.packing_utils import dequantize_gemm  # noqa: E402


def write(folder, version, group_size):
    model, layers = small(), {}
    for path, plain in projections(model).items():
        groups = plain.weight.data.unflatten(1, (-1, group_size))
        scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
        zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        plain.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        layers[path] = gemm = WQLinear_GEMM.from_linear(plain, 4, group_size, scales=scales.T, zeros=zeros.T)
        if version == "gemv":
            layers[path] = WQLinear_GEMV.from_linear(plain, 4, group_size, scales=scales, zeros=zeros)
        plain.weight.data = dequantize_gemm(
            gemm.qweight, gemm.qzeros, gemm.scales.float(), 4, group_size
        ).T.contiguous()
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": version}
    save_with(model, layers, folder, settings)
    return model


run(write)
