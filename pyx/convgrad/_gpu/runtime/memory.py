"""Device memory, kept for reuse because the driver's own free waits for the whole GPU.

All of convgrad's work is on one stream, so a block may be handed out again while kernels still use it.
"""

import threading
from collections import defaultdict, deque

from convgrad._gpu.runtime import driver


class Block:
    """An allocation, which goes back to its pool when the last array over it does."""

    def __init__(self, address: int, size: int, returned: deque[tuple[int, int]]) -> None:
        self.address, self._size, self._returned = address, size, returned

    def __del__(self) -> None:
        # This runs on any thread and at any moment, so it takes no lock and makes no driver call.
        self._returned.append((self.address, self._size))


class Pool:
    """Holds at most about `limit` unused bytes. Its context must be current."""

    def __init__(self, limit: int) -> None:
        self._limit, self._idle_bytes = limit, 0
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._returned: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Block:
        with self._lock:
            while self._returned:
                address, returned_size = self._returned.popleft()
                self._idle[returned_size].append(address)
                self._idle_bytes += returned_size
            if self._idle.get(size):
                self._idle_bytes -= size
                return Block(self._idle[size].pop(), size, self._returned)
            if self._idle_bytes > self._limit:
                self._free_idle()
            try:
                return Block(driver.allocate(size), size, self._returned)
            except MemoryError:
                self._free_idle()
            try:
                return Block(driver.allocate(size), size, self._returned)
            except MemoryError:
                raise MemoryError(f"the GPU has no room for {size} more bytes") from None

    def _free_idle(self) -> None:
        idle, self._idle, self._idle_bytes = self._idle, defaultdict(list), 0
        for addresses in idle.values():
            for address in addresses:
                driver.free(address)
