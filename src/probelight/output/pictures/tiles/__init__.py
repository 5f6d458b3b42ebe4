"""One sample's picture, with a file for each kind of data."""
