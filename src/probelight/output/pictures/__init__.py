"""Turns inputs and attributions into pictures."""
