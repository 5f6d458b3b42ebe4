"""What each of the three callbacks computes in a run."""
