"""Searches. Their only state is their runs, so any client can continue one."""
