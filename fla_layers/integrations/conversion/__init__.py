"""Makes our models from Llama-style ones of transformers."""
