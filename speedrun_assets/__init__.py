"""What exists: the Dagster assets and the command line."""
