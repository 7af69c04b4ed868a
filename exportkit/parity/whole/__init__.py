"""The check of a model with an encoder, as a whole: on its processor's inputs, through `generate`."""
