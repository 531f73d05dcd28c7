"""Optimizers, and how their work is split over ranks."""
