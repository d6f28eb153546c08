"""Reads the kernels' sources. It loads without PyCUDA."""

import re
from pathlib import Path


def text_with_headers(folder: Path, file: str) -> str:
    """The file, followed by each header that it includes, directly or not."""
    names, text = [file], ""
    for name in names:  # which grows on the way
        text += (folder / name).read_text("utf-8")
        names += [header for header in dict.fromkeys(re.findall(r'#include "(.+)"', text)) if header not in names]
    return text
