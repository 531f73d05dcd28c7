"""A table and plots of whatever has been trained."""
