"""The same as `scale` for int4, whose calibration takes far longer."""

from benchmarks.scale import EXPERTS, exported
from benchmarks.synthetic import llama


def run():
    return {
        "scale, int4": {"experts": exported(EXPERTS, "int4"), "0.55B": exported(llama(1024, 2816, 40, 32_000), "int4")}
    }
