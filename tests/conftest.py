"""Keeps every test, and every process that one starts, away from real clouds, telemetry and the caller's ranks."""

import os

from hypothesis import settings

for name in list(os.environ):
    if name.startswith(("AWS_", "FSSPEC_")) or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    JAX_PLATFORMS="cpu",
    GLOO_SOCKET_IFNAME="lo" if os.path.exists("/sys/class/net/lo") else "lo0",
    OMP_NUM_THREADS="1",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
