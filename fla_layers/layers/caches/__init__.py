"""What a mixer keeps of the past."""
