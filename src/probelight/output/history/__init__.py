"""The raw maps of every run, in files that need no pickle. docs/history.md describes the format."""
