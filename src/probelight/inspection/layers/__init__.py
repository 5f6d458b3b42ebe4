"""Which layers keep a grid of positions over the input, and the one to draw a map at."""
