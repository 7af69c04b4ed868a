"""How many of a prompt's tokens one step takes."""

from __future__ import annotations

from exportkit.contract.manifest import Manifest

CHUNK = 512  # tokens of a long prompt in one step

# A graph gives logits for every token of a step. Those that nobody asked for may take this share of the size of its
# weights, or the minimum. A fixed amount would slow down a large model, which reads all its weights at each step.
_SPARE_LOGITS_SHARE = 1 / 8
_SPARE_LOGITS_MINIMUM = 16 * 2**20  # bytes
_LOGIT = 4  # bytes


def chunk_for_last_logits(manifest: Manifest, batch: int, most: int = CHUNK) -> int:
    """For a call that wants only its last tokens' logits."""
    if manifest.options.logits == "last":
        return most
    weights = sum(digest.size for digest in manifest.graph_files.values())
    spare = max(_SPARE_LOGITS_MINIMUM, int(weights * _SPARE_LOGITS_SHARE))
    return min(most, max(1, spare // (batch * manifest.spec.vocab_size * _LOGIT)))
