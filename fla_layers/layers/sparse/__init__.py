"""The mixers that attend to part of the keys."""
