"""From the planner's choice to each worker's instructions."""
