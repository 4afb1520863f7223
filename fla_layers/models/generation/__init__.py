"""What transformers' `generate` needs, and the replay of its steps."""
