"""Front ends: Python functions and model files become programs."""
