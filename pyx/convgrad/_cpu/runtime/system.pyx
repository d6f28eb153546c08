"""All that is asked of the operating system beyond POSIX, so that a port to another changes this file alone.

Each answer is 0 where the system does not give one, and the callers have a default for that.
"""

import math
import re
from pathlib import Path, PurePosixPath


cdef extern from * nogil:
    """
    #ifdef __linux__
    #include <sched.h>
    static int count_affinity(void) {
        cpu_set_t cores;
        return sched_getaffinity(0, sizeof cores, &cores) ? 0 : CPU_COUNT(&cores);
    }

    #include <sys/syscall.h>
    #define runs_on_first_thread() (syscall(SYS_gettid) == getpid())

    #include <link.h>
    #include <string.h>
    static int compare_library(struct dl_phdr_info *library, size_t size, void *data) {
        const char **names = data;
        (void)size;
        if (strcmp(library->dlpi_name, names[0]) == 0)
            return 1;
        return strstr(library->dlpi_name, names[1]) ? -1 : 0;
    }
    /* Whether the library at `path` was loaded before every library whose path contains `part`. */
    static int loaded_before(const char *path, const char *part) {
        const char *names[] = {path, part};
        return dl_iterate_phdr(compare_library, names) > 0;
    }
    #else
    #define count_affinity() 0
    #define runs_on_first_thread() 0
    #define loaded_before(path, part) 0
    #endif

    #include <unistd.h>
    #ifdef _SC_LEVEL1_DCACHE_SIZE
    static long cache_of_libc(int n) {
        return sysconf(n == 1 ? _SC_LEVEL1_DCACHE_SIZE : n == 2 ? _SC_LEVEL2_CACHE_SIZE : _SC_LEVEL3_CACHE_SIZE);
    }
    #else
    #define cache_of_libc(n) 0
    #endif
    """
    int count_affinity()
    bint runs_on_first_thread()
    bint loaded_before(const char* path, const char* part)
    long cache_of_libc(int level)

_FLAGS_FIELD = 6  # of /proc/self/stat, counting from 0 at the field after the process's name
_FORKED_WITHOUT_EXEC = 0x40  # the flag that Linux calls PF_FORKNOEXEC
# By the type of the file system: the files that give a group's CPU time and then its period, in microseconds.
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


cdef int affinity_cores() noexcept nogil:
    # How many cores the calling thread may run on now.
    return count_affinity()


def data_cache_bytes(level):
    """The size of the first core's cache, and only failing that the C library's answer.

    glibc asks whichever core it runs on. With two kinds of core, blocks and so results would vary from run to run.
    """
    return listed_cache_bytes(level) or max(cache_of_libc(level), 0)


def listed_cache_bytes(level, root=Path("/")):
    """The size that sysfs gives for the first core. Here and below, tests pass a `root` of their own."""
    for cache in root.glob("sys/devices/system/cpu/cpu0/cache/index*"):
        facts = " ".join([_read(cache / name).strip() for name in ("level", "type", "size")])
        size = re.fullmatch(rf"{level} (?:Data|Unified) (\d+)K", facts)
        if size:
            return int(size[1]) << 10
    return 0


def is_forked(root=Path("/")):
    """Whether the process is a copy of another, and has not started a program of its own since."""
    fields = _read(root / "proc/self/stat").rpartition(")")[2].split()  # after its name, which may hold anything
    return len(fields) > _FLAGS_FIELD and bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)


cdef bint is_first_thread() noexcept nogil:
    # Whether this is the process's main thread. In a forked process that is the one which called fork.
    return runs_on_first_thread()


cdef bint is_loaded_before_convgrad(const char* library) noexcept nogil:
    # Whether the shared library at this path was loaded before any of convgrad's extension modules.
    return loaded_before(library, "/convgrad/_")


def quota_cores(root=Path("/")):
    """A container's limit: the tightest quota on the way from the process's control group to the top, rounded up."""
    quotas = []
    for kind, folder in _group_folders(root):
        quota = re.fullmatch(r"(\d+)\s+(\d+)\s*", " ".join([_read(folder / name) for name in _QUOTA_FILES[kind]]))
        if quota:
            quotas.append(math.ceil(int(quota[1]) / int(quota[2])))
    return min(quotas, default=0)


def _group_folders(root):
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
            local = groups[kind].relative_to(_unescape(top))
            for folder in (local, *local.parents):
                yield kind, root / _unescape(mount_point) / folder


def _unescape(path):
    """The kernel writes a path's white space and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _read(path):
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
