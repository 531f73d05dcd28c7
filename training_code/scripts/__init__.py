"""A user's own training script, run unchanged."""
