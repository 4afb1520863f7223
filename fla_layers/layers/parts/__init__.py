"""What mixers are built from."""
