"""Device memory: which streams and graphs use it, and a pool, because the driver's own free waits for the whole GPU."""

cimport cython
from libc.stdint cimport int64_t

from convgrad._gpu.runtime.graphs cimport Graph, release_destroyed_graphs

import math
import threading
from sys import is_finalizing

from convgrad._gpu.runtime import driver
from convgrad._gpu.runtime.views import WIDEST_PACK

cdef enum:
    BLOCKS_PER_WAIT = 16  # of one size, whose users are unknown

cdef object python_is_ending = is_finalizing  # a module's own names are gone by then


@cython.no_gc_clear
cdef class Memory:
    """What the views of one array share. Its methods need the device's context and lock."""

    def __init__(self, stream):
        self.users = (stream,)

    cpdef bint use_on(self, stream, bint writes, Graph capture) except -1:
        """Puts the stream's next work after all that it conflicts with. Returns whether a graph is among that.

        `capture` is the graph that the stream is capturing, if any.
        """
        conflicts_with_graph = self.meet_graphs(writes, capture)
        if writes:
            for user in self.users:
                if user != stream:
                    driver.order_streams(user, stream)
            self.users = (stream,)
        elif stream not in self.users:
            driver.order_streams(self.users[0], stream)
            self.users += (stream,)
        return conflicts_with_graph

    cpdef bint meet_graphs(self, bint writes, Graph capture) except -1:
        """Notes a use by `capture`. Without one, waits if a graph conflicts with the use, and returns whether so."""
        cdef Graph graph
        if self.graphs is None and capture is None:
            return False
        self.graphs = {graph: written for graph, written in (self.graphs or {}).items() if not graph.is_destroyed}
        if capture is not None:
            self.graphs[capture] = writes or self.graphs.get(capture, False)
            if type(self) is Block:
                capture.blocks.add(self)
            return False
        if not self.graphs or not (writes or any(self.graphs.values())):
            return False
        driver.finish_context()  # a graph is launched on any stream, and convgrad is not told
        return True


cdef class ForeignMemory(Memory):
    """Owned by another library, which does not know when convgrad is done with it. That may have named its stream."""

    def __init__(self, stream, owner, producer):
        self.users, self.owner, self.producer = (stream,), owner, producer


@cython.no_gc_clear
cdef class Block(Memory):
    """An allocation, which goes back to its pool with the last array or graph that has it."""

    def __dealloc__(self):
        user = None if self.is_lent or len(self.users) > 1 else self.users[0]
        self.pool.returned.append(((self.size, user), self.address))
        self.pool.returned_bytes += <int64_t>self.size
        self.pool.keep_to_limit()


cdef ForeignMemory from_allocator(size, stream):
    owner = stream.allocator(size)
    interface = owner.__cuda_array_interface__
    address, given = interface["data"][0], math.prod(interface["shape"]) * int(interface["typestr"][2:])
    if given < size or address % WIDEST_PACK:
        raise ValueError(
            f"allocator gave {given} bytes at {address:#x}; expected {size} at a multiple of {WIDEST_PACK}"
        )
    cdef ForeignMemory memory = ForeignMemory(stream, owner, None)
    memory.address = address
    return memory


@cython.no_gc_clear
cdef class Pool:
    """Holds at most `limit` unused bytes. Beyond that it frees the sizes that have lain idle the longest.

    A stream may have its own block again while its kernels still use it. Others must first be waited for.
    """

    def __init__(self, limit, context):
        self.limit, self.context, self.lock = limit, context, threading.Lock()
        self.idle, self.returned = {}, []

    cpdef Memory allocate(self, size, stream):
        """From the stream's own allocator, if it has one."""
        if stream.allocator is not None:
            return from_allocator(size, stream)
        release_destroyed_graphs()
        try:
            with self.lock:
                self.shelve_returned()
                shelf = size, stream
                if shelf in self.idle:
                    address = self.take(shelf)
                else:
                    with self.context:
                        address = self.find_room(size, stream)
        finally:
            self.keep_to_limit()
        cdef Block block = Block.__new__(Block)
        block.users, block.address, block.size, block.pool = (stream,), address, size, self
        return block

    def empty(self):
        with self.lock:
            self.shelve_returned()
            self.shrink_to(0)
        self.keep_to_limit()

    cdef find_room(self, size, stream):
        least = 1 if self.idle_bytes + size > self.limit else BLOCKS_PER_WAIT
        if len(self.idle.get((size, None), ())) >= least and not driver.is_capturing(stream):
            driver.finish_context()
            self.idle[size, stream] = self.idle.pop((size, None))
            return self.take((size, stream))
        try:
            return driver.allocate(size)
        except MemoryError:
            self.shrink_to(0)
        try:
            return driver.allocate(size)
        except MemoryError:
            raise MemoryError(f"the GPU has no room for {size} more bytes") from None

    cdef take(self, tuple shelf):
        cdef list addresses = self.idle[shelf]
        if len(addresses) == 1:
            del self.idle[shelf]
        self.idle_bytes -= <int64_t>shelf[0]
        return addresses.pop()

    cdef keep_to_limit(self):
        # A block is dropped on any thread and at any moment, even under the lock. So this never waits for the lock,
        # and whoever has held that calls this afterwards.
        while self.idle_bytes + self.returned_bytes > self.limit:
            if python_is_ending() or not self.lock.acquire(False):
                return
            try:
                self.shelve_returned()
            finally:
                self.lock.release()

    cdef shelve_returned(self):
        self.returned_bytes = 0
        while self.returned:
            shelf, address = self.returned.pop()
            addresses = self.idle.pop(shelf, [])
            addresses.append(address)
            self.idle[shelf] = addresses  # as the last in the order of the shelves
            self.idle_bytes += <int64_t>shelf[0]
        self.shrink_to(self.limit)

    cdef shrink_to(self, int64_t most_bytes):
        while self.idle_bytes > most_bytes:
            with self.context:
                driver.free(self.take(next(iter(self.idle))))
