"""Settings that keep Ray and the storage clients of a single-machine job on this machine."""

import os

RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray start` reports even the opt-out, so it is given an address that is no URL.
    "RAY_USAGE_STATS_REPORT_URL": "none",
    # Despite its name this holds on Linux too: the node's address becomes 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
CLIENT_SETTINGS = {
    # Set this one to "false" to read S3 with an EC2 instance's role.
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def keep_local() -> None:
    """Turn off usage reports and cloud metadata look-ups, unless the user has set otherwise.

    Ray's dashboard process has a look-up that no variable turns off. Start Ray with
    `raylora.pipeline.local_ray` to stop that one as well.
    """
    for name, value in {**RAY_SETTINGS, **CLIENT_SETTINGS}.items():
        os.environ.setdefault(name, value)
