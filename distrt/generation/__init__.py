"""Text from a language model, on the workers and the weights that train it."""
