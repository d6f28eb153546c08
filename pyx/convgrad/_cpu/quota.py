"""The CPU quota of the process's control group, which is how a container's limit is set."""

import math
from pathlib import Path


def quota_cores(root: Path = Path("/")) -> int | None:
    """The tightest quota on the way from the process's group to the top, in whole cores; None if there is none."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group as the top, under a path that only the host has.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            match " ".join(_read(mount / folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
