"""Every patch, in the order of application."""

from exportkit.patching import caches, experts, masks, recurrent, rope, sparse

PATCHES = (*caches.PATCHES, *masks.PATCHES, *rope.PATCHES, *experts.PATCHES, *recurrent.PATCHES, *sparse.PATCHES)
