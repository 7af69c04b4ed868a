"""Running a decoder, eager or exported, and generating with it."""
