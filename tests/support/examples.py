"""Runs an example that ends in a picture."""

from pathlib import Path

from matplotlib.image import imread

from support.processes import start_script

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def output_of_example(name, folder):
    process = start_script(EXAMPLES / f"{name}.py", cwd=folder)
    assert process.returncode == 0, process.stderr
    assert imread(folder / "build" / f"{name}.png")[..., :3].std() > 0.1, "the picture is blank"
    return process.stdout
