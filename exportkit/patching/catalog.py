"""Every patch, in the order of application."""

from exportkit.patching import (
    caches,
    dynamo,
    encoders,
    experts,
    legacy,
    masks,
    recurrent,
    rope,
    scripts,
    sounds,
    sparse,
    tiles,
    vision,
)

PATCHES = (
    *caches.PATCHES,
    *legacy.RUNNING,
    *masks.PATCHES,
    *rope.PATCHES,
    *experts.PATCHES,
    *recurrent.PATCHES,
    *sparse.PATCHES,
    *vision.PATCHES,
    *tiles.PATCHES,
    *sounds.PATCHES,
    *encoders.PATCHES,
    *scripts.PATCHES,
    *dynamo.PATCHES,
)
