"""The networks, and the fast and plain forms of their pieces."""
