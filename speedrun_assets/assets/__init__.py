"""Factories that make the Dagster assets from the catalog."""
