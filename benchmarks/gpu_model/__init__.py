"""The GPU path without a GPU: real torch, Inductor and Triton over a driver that only counts."""
