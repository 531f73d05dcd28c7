"""The variables that a user's script gets. Any other could change its result unseen, or leak."""

import fnmatch
import os
from collections.abc import Iterable

BASE = (
    # The machine
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TZ", "LANG", "LC_*", "TMPDIR"),
    *("XDG_CACHE_HOME", "SSL_CERT_*", "REQUESTS_CA_BUNDLE", "*_proxy", "*_PROXY"),
    # Python, libraries and compilers
    *("PYTHONPATH", "PYTHONUNBUFFERED", "VIRTUAL_ENV", "CONDA_PREFIX", "CC", "CXX", "CPATH"),
    *("LIBRARY_PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "*_NUM_THREADS", "GOMP_SPINCOUNT"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_PTXAS_PATH"),
    # GPUs and the network between them
    *("CUDA_*", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"),
    *("NCCL_*", "TORCH_NCCL_*", "GLOO_*", "FI_*", "OFI_NCCL_*"),
    # torchrun's
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_*"),
    # Where the hub and W&B are, but no key to either
    *("HF_HOME", "HF_ENDPOINT", "HF_HUB_*"),
    *("WANDB_MODE", "WANDB_DISABLED", "WANDB_ERROR_REPORTING"),
    *("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"),
    # Ours
    *("SPEEDRUN_DEVICE", "SPEEDRUN_MARK_*"),
)


def inherited(secrets: Iterable[str]) -> dict[str, str]:
    patterns = (*BASE, *secrets)
    return {
        name: value
        for name, value in os.environ.items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    }
