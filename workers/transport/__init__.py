"""Links that carry arrays from worker to worker."""
