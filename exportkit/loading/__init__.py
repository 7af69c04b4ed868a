"""From a Hub id, a folder or a live model to an fp32 eager module."""
