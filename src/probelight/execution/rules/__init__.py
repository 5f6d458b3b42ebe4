"""Changed backward rules. They replace operations as these run, so functional and reused ones are covered too."""
