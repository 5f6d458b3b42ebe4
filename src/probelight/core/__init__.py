"""Plain data and errors, which every other folder shares."""
