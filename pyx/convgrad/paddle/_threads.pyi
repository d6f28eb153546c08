from collections.abc import Mapping

SYMBOLS: tuple[str, ...]

def bind(addresses: Mapping[str, int]) -> None: ...
