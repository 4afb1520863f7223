"""Measure how much text a tokenizer loses."""

from fla_layers.cli.data.round_trip import RoundTrip

__all__ = ["RoundTrip"]
