"""What keeps training untouched while we run the model."""
