"""Device memory: which streams use it, and a pool, because the driver's own free waits for the whole GPU."""

cimport cython

from convgrad._gpu.runtime import driver

cdef enum:
    BLOCKS_PER_WAIT = 16  # of one size, whose users are unknown


@cython.no_gc_clear
cdef class Memory:
    """What the views of one array share. Its methods need the device's context and lock."""

    def __init__(self, stream):
        self.users = (stream,)

    cpdef read_on(self, stream):
        if stream not in self.users:
            driver.order_streams(self.users[0], stream)
            self.users += (stream,)

    cdef write_on(self, stream):
        for user in self.users:
            if user != stream:
                driver.order_streams(user, stream)
        self.users = (stream,)


cdef class Loan(Memory):
    """Another library's, which does not know when convgrad is done with it. It may have named its own stream."""

    def __init__(self, stream, owner, producer):
        self.users, self.owner, self.producer = (stream,), owner, producer


@cython.no_gc_clear
cdef class Block(Memory):
    """An allocation, which goes back to its pool when the last array over it does, unless a graph has its address."""

    def __dealloc__(self):
        # This runs on any thread and at any moment, so it takes no lock and makes no driver call.
        if not self.is_in_graph:
            user = None if self.is_lent or len(self.users) > 1 else self.users[0]
            self.returned.append(((self.size, user), self.address))


cdef class Pool:
    """Holds at most about `limit` unused bytes. Its methods need the device's lock.

    A stream may have its own block again while its kernels still use it. Others must first be waited for.
    """

    def __init__(self, limit, context):
        self.limit, self.context, self.idle, self.returned = limit, context, {}, []

    cpdef Block allocate(self, size, stream):
        while self.returned:
            shelf, address = self.returned.pop()
            self.idle.setdefault(shelf, []).append(address)
        cdef list idle = self.idle.get((size, stream))
        if idle:
            address = idle.pop()
        else:
            with self.context:
                address = self.find_room(size, stream)
        cdef Block block = Block.__new__(Block)
        block.users, block.address, block.size, block.returned = (stream,), address, size, self.returned
        return block

    cdef find_room(self, size, stream):
        if driver.is_capturing(stream):  # nothing may be waited for
            return driver.allocate(size)
        is_full = sum([shelf[0] * len(addresses) for shelf, addresses in self.idle.items()]) > self.limit
        if len(self.idle.get((size, None), ())) >= (1 if is_full else BLOCKS_PER_WAIT):
            driver.finish_context()
            self.idle[size, stream] = self.idle.pop((size, None))
            return self.idle[size, stream].pop()
        if is_full:
            self.free_idle()
        try:
            return driver.allocate(size)
        except MemoryError:
            self.free_idle()
        try:
            return driver.allocate(size)
        except MemoryError:
            raise MemoryError(f"the GPU has no room for {size} more bytes") from None

    cdef free_idle(self):
        driver.finish_context()
        idle, self.idle = self.idle, {}
        for addresses in idle.values():
            for address in addresses:
                driver.free(address)
