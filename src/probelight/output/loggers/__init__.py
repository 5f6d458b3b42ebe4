"""Sends the numbers and pictures of a run to TensorBoard, W&B or files. Each logger has a file."""
