"""What transformers remembers of where a model came from."""

from __future__ import annotations

import transformers


def loaded_commit(config: transformers.PretrainedConfig) -> str | None:
    """The Hub commit that a config was read from. Recent versions of transformers 5 no longer keep it."""
    return getattr(config, "_commit_hash", None)
