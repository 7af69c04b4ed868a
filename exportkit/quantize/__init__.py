"""Lower precision, chosen by measuring the model on text."""
