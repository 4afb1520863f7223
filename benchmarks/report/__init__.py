"""Turns the JSON of benchmark runs into tables and plots. It measures nothing."""
