"""The CPU quota of the process's control group, which is how a container's limit is set."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def quota_cores(root: Path = Path("/")) -> int | None:
    """The tightest quota on the way from the process's group to the top, in whole cores; None if there is none."""
    quotas = []
    for kind, folder in _group_folders(root):
        match " ".join(_read(folder / name) for name in _QUOTA_FILES[kind]).split():
            case [quota, period] if quota.isdigit():
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def _group_folders(root: Path) -> Iterator[tuple[str, Path]]:
    """The file system type and folder of the process's CPU group and of each group above it, in every mount."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    mounts = re.findall(r"(?m)^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) ", _read(root / "proc/self/mountinfo"))
    for top, mount_point, kind in mounts:
        # A container's mount starts at its own group, or at one above it.
        if kind in groups and groups[kind].is_relative_to(_unescape(top)):
            own = groups[kind].relative_to(_unescape(top))
            for folder in (own, *own.parents):
                yield kind, root / _unescape(mount_point) / folder


def _unescape(path: str) -> str:
    """The kernel writes a path's white space and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
