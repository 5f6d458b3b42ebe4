"""From a task and its labels to one score for each sample. Each family of tasks has a file."""
