"""`python -m benchmarks.suites.fine_tune`: fine-tunes a pretrained ResNet-50 with and without convgrad.

The task is to tell which of scikit-image's photographs a crop comes from. In float32, training amplifies rounding
until any two runs drift apart: a stock run in channels-last memory shows how far. So the verdict comes from the same
two runs in float64, where a wrong gradient has nothing to hide behind.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Iterator
from time import perf_counter

import skimage.data
import torch
from torch import Tensor, nn
from transformers import ResNetForImageClassification

from benchmarks.measure.machine import processor_name
from benchmarks.report.table import Table, times
from convgrad.torch import accelerate

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "immunohistochemistry", "rocket")
STEPS = 20
SHOWN = (1, 10, STEPS)
BATCH = 8
SIDE = 224
FLOAT64_TOLERANCE = 1e-6


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    """The same ones on every call, scaled as the model's were."""
    generator = torch.Generator().manual_seed(0)
    mean, spread = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    photographs = [(torch.tensor(getattr(skimage.data, name)()) / 255 - mean) / spread for name in PHOTOGRAPHS]
    for _ in range(STEPS):
        labels, crops = torch.randint(len(photographs), (BATCH,), generator=generator), []
        for label in labels:
            top, left = (
                torch.randint(length - SIDE, (), generator=generator) for length in photographs[label].shape[:2]
            )
            crops.append(photographs[label][top : top + SIDE, left : left + SIDE])
        yield torch.stack(crops).permute(0, 3, 1, 2).contiguous(), labels


def fine_tune(model: nn.Module) -> tuple[Tensor, float]:
    """Each step's loss, and the median seconds of a step."""
    optimiser = torch.optim.SGD(model.train().parameters(), lr=3e-3, momentum=0.9)
    losses, seconds = [], []
    for images, labels in batches():
        began = perf_counter()
        optimiser.zero_grad()
        loss = model(images.to(model.dtype), labels=labels).loss
        loss.backward()
        optimiser.step()
        seconds.append(perf_counter() - began)
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64), statistics.median(seconds)


def variants(stock: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    forms = {"": {}, ", channels last": {"memory_format": torch.channels_last}, ", float64": {"dtype": torch.float64}}
    for form, conversion in forms.items():
        yield f"stock{form}", copy.deepcopy(stock).to(**conversion)
        yield f"convgrad{form}", accelerate(copy.deepcopy(stock).to(**conversion))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50", help="its name on the Hugging Face hub, or a folder")
    name = parser.parse_args().model
    torch.manual_seed(0)
    stock = ResNetForImageClassification.from_pretrained(
        name, num_labels=len(PHOTOGRAPHS), ignore_mismatched_sizes=True
    )
    losses, seconds = {}, {}
    for run, model in variants(stock):
        losses[run], seconds[run] = fine_tune(model)
    gaps = {
        run: (losses[run] - losses["stock, float64" if "float64" in run else "stock"]).abs().max() for run in losses
    }
    rows = [
        [run, *(f"{losses[run][step - 1]:.5f}" for step in SHOWN), f"{gaps[run]:.2g}", f"{1e3 * seconds[run]:.0f}"]
        for run in losses
    ]
    header = ["run", *(f"loss, step {step}" for step in SHOWN), "largest gap to stock", "ms per step"]
    theirs, ours = (min(seconds[side], seconds[f"{side}, channels last"]) for side in ("stock", "convgrad"))
    notes = [f"With each in its faster memory format, a float32 step is {times(theirs / ours)} as fast."]
    notes += [f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"]
    print(Table(f"Fine-tuning {name}", header, rows, notes, 1).markdown())
    if not (gap := gaps["convgrad, float64"]) <= FLOAT64_TOLERANCE:
        sys.exit(f"the float64 losses differ by {gap:.3g}; expected at most {FLOAT64_TOLERANCE}")


if __name__ == "__main__":
    main()
