"""The update rule, the schedule and weight averaging."""
