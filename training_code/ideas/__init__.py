"""A user's own code in a recipe. Only `source.py` may be imported without torch."""
