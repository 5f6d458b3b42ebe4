"""Which of a step's tensors are the scores, what kind they are, and which are their labels."""
