"""What a watched pass or step shows about a model: its inputs, outputs, layers and grids."""
