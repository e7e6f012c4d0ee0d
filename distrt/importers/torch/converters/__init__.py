"""What ATen operators mean. A row takes the first argument, and the rest by their ATen names."""
