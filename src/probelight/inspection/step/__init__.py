"""What the user's step really does: it is recorded, its loss is found, and the way there is replayed and checked."""
