"""From a saved history to one HTML page, and the command line."""
