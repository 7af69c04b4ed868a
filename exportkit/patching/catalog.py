"""Every patch, in the order of application."""

from exportkit.patching import caches, dynamo, experts, legacy, masks, recurrent, rope, scripts, sparse, vision

PATCHES = (
    *caches.PATCHES,
    *legacy.RUNNING,
    *masks.PATCHES,
    *rope.PATCHES,
    *experts.PATCHES,
    *recurrent.PATCHES,
    *sparse.PATCHES,
    *vision.PATCHES,
    *scripts.PATCHES,
    *dynamo.PATCHES,
)
