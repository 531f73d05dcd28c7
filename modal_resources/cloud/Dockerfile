# A starting point for an image of your own, with nvcc for custom kernels and RDMA for clusters.
# It must provide `python` (3.11 or later), a C compiler, torch, numpy and safetensors.
# The project's code is mounted when a container starts, so do not copy it in.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        git python3-dev python3-venv libibverbs1 libibverbs-dev libhwloc15 libnl-route-3-200 \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

RUN pip install --no-cache-dir numpy==2.4.6 safetensors==0.8.0 torch==2.13.0 wandb==0.32.0
