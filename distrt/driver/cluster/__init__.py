"""Starting workers, and calling them."""
