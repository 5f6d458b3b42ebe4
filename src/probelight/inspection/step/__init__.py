"""How the user's step gets from a batch to its scores."""
