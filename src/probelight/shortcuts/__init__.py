"""Finds what predictions depend on: attributions propose a suspect, and an intervention on other samples tests it."""
