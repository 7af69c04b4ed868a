import sys

from exportkit.errors import brief
from exportkit.patching.catalog import PATCHES
from exportkit.patching.engine import holding
from patches.support import case_of

for patch in (each for each in PATCHES if each.name in sys.argv[1:] or len(sys.argv) == 1):
    if not patch.applies:
        print(f"{patch.name}: skipped, {patch.otherwise}")
        continue
    for label, chosen in (("stock", ()), ("patched", PATCHES)):
        case = case_of(patch)
        try:
            with holding(chosen):
                case()
            print(f"{patch.name}, {label}: passes")
        except Exception as error:
            print(f"{patch.name}, {label}: fails, {brief(error, 120)}")
