"""Running the model: chunks, shared and sampled passes, and backward rules."""
