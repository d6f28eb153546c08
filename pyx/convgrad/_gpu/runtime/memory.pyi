from contextlib import AbstractContextManager

from convgrad._gpu.runtime.streams import Stream

class Memory:
    users: tuple[Stream, ...]
    is_lent: bool
    def __init__(self, stream: Stream) -> None: ...
    def read_on(self, stream: Stream) -> None: ...

class Loan(Memory):
    def __init__(self, stream: Stream, owner: object, producer: int | None) -> None: ...

class Block(Memory):
    address: int

class Pool:
    def __init__(self, limit: int, context: AbstractContextManager[None]) -> None: ...
    def allocate(self, size: int, stream: Stream) -> Block: ...
