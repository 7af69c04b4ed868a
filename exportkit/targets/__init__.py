"""Where an ONNX graph is meant to run, a file each. Other packages ask a target what it has, and never for its name."""

from typing import Literal

from exportkit.targets.cuda import CUDA
from exportkit.targets.ort import ORT
from exportkit.targets.portable import PORTABLE
from exportkit.targets.target import Kernel, Target
from exportkit.targets.web import WEB

__all__ = ["DEFAULT", "STANDARD", "TARGETS", "Kernel", "Target", "TargetName"]

TargetName = Literal["ort", "web", "portable", "cuda"]
TARGETS = {target.name: target for target in (ORT, WEB, PORTABLE, CUDA)}

DEFAULT: TargetName = "ort"
STANDARD: TargetName = "portable"
