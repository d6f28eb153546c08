"""python wheels/repair.py WHEEL FOLDER: makes a built wheel a manylinux one, with libgomp inside it.

auditwheel gives a bundled library a name of its own. PyTorch's libgomp would then load beside ours, and the two
pools of spinning threads would take each other's cores. Under its usual name, whichever loads first serves both.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SONAME = "libgomp.so.1"
NOTICES = Path(__file__).parent / "notices"


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def restore_soname(tree: Path) -> None:
    (bundled,) = (tree / "convgrad.libs").iterdir()  # anything more would need a notice too
    run("patchelf", "--set-soname", SONAME, bundled.rename(bundled.with_name(SONAME)))
    for module in (tree / "convgrad").rglob("*.so"):
        # The whole search path is replaced, since the compiler and Python add folders of the machine that builds.
        libraries = os.path.relpath(bundled.parent, module.parent)
        run("patchelf", "--replace-needed", bundled.name, SONAME, module)
        run("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{libraries}", module)


def main(wheel: str, destination: str) -> None:
    with TemporaryDirectory() as name:
        scratch = Path(name)
        run("auditwheel", "repair", "--wheel-dir", scratch, wheel)
        (repaired,) = scratch.glob("*.whl")
        run("wheel", "unpack", "--dest", scratch / "unpacked", repaired)
        (tree,) = (scratch / "unpacked").iterdir()
        restore_soname(tree)
        (metadata,) = tree.glob("*.dist-info")
        shutil.copytree(NOTICES, metadata / "licenses" / "libgomp")
        run("wheel", "pack", "--dest-dir", destination, tree)


if __name__ == "__main__":
    main(*sys.argv[1:])
