"""The driver's side of a pipeline: clusters, parameters and steps."""
