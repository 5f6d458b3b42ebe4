"""Finds what predictions depend on: the data or the attributions propose a cue, and swapping it tests the model."""
