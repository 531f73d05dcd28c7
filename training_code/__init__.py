"""What a job does: recipes, data, models and the training loop. Torch and files, no more."""
