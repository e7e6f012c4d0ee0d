"""Choose the cut, the micro-batches and the schedule."""
