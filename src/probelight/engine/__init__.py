"""Runs passes over a model without disturbing it. Knows torch, and nothing of Lightning or of pictures."""
