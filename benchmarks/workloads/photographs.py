"""Crops of scikit-image's photographs, each labelled with the photograph that it comes from."""

from collections.abc import Iterator

import skimage.data
import torch
from torch import Tensor

# The pretrained models that they are scaled for, on the Hugging Face hub.
RESNET_18, RESNET_50 = "microsoft/resnet-18", "microsoft/resnet-50"
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "immunohistochemistry", "rocket")
STEPS = 20
BATCH = 8
SIDE = 224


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


def first_crops(count: int) -> tuple[Tensor, Tensor]:
    """One batch of any size up to all, with its labels."""
    images, labels = map(torch.cat, zip(*batches(), strict=True))
    return images[:count].clone(), labels[:count]
