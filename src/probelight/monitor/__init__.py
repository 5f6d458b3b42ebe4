"""A run from start to end, and what is kept between runs. Nothing here knows Lightning."""
