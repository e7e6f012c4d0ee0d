"""What micro-batching does about an op that needs rows which the micro-batch lacks."""
