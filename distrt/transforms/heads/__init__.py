"""Run an output layer together with its loss, so that no step stores all the logits."""
