"""What a run gives to output: plain data on the CPU."""
