from typing import Any

from numpy.typing import NDArray

def import_capsule(capsule: object) -> NDArray[Any]: ...
