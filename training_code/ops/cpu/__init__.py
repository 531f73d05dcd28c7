"""A CPU's kernels: one small C++ library, which builds in seconds and serves every size.

torch.compile would take longer to start than a sprint takes to train. Each kernel is the twin of a
plain function in `ops/`, which runs instead on a GPU or without a C++ compiler.
"""
