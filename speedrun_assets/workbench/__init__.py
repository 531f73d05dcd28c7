"""A contestant's own recipes and scripts, the verdict on them, and what a checkpoint can do."""
