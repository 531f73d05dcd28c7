"""The Modal target. Only this package imports the SDK."""
