"""The stages of an export, and the flows that run them: build, check and blame."""
