"""A run's tensors: where they are, and how they are moved, updated and saved."""
