"""Runs one node's share of a launch, the same way here and in a Modal container."""
