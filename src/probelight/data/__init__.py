"""Probes, and where their samples come from."""
