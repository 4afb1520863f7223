"""Turns the JSON of benchmark runs into the tables and plots of docs/benchmarks.md. It measures nothing."""
