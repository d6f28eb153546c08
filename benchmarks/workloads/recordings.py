"""The operands that the 3x3 layers of stride 1 meet in real training steps."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import ResNetForImageClassification

from benchmarks.workloads.operands import Operands
from benchmarks.workloads.photographs import RESNET_50, SIDE, batches


def record(model: nn.Module, loss: Callable[[], Tensor]) -> list[Operands]:
    seen: list[tuple[Tensor, Tensor, Tensor]] = []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3) and layer.stride == (1, 1):
            layer.register_forward_hook(lambda layer, inputs, y: seen.append((inputs[0], layer.weight, y)))
    gradients = torch.autograd.grad(loss(), [y for _, _, y in seen])
    return [
        {"x": x.detach().numpy(), "w": w.detach().numpy(), "dy": dy.numpy()}
        for (x, w, _), dy in zip(seen, gradients, strict=True)
    ]


def resnet50(training: bool) -> list[Operands]:
    """The pretrained network on crops of photographs. With frozen statistics its gradients are the more uneven."""
    model = ResNetForImageClassification.from_pretrained(RESNET_50).train(training)
    images, labels = next(batches())
    return record(model, lambda: model(images, labels=labels).loss)


class UNet(nn.Module):  # type: ignore[misc]
    """It has no bias and no normalisation, so what is empty stays exactly 0 in both directions."""

    def __init__(self) -> None:
        super().__init__()
        sizes = (3, 32), (32, 64), (64, 128), (192, 64), (96, 32)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, width, 3, padding=1, bias=False),
                nn.ReLU(),
                nn.Conv2d(width, width, 3, padding=1, bias=False),
                nn.ReLU(),
            )
            for inputs, width in sizes
        )
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.stages[0](x)
        middle = self.stages[1](functional.max_pool2d(fine, 2))
        x = self.stages[2](functional.max_pool2d(middle, 2))
        for stage, skip in zip(self.stages[3:], (middle, fine), strict=True):
            x = stage(torch.cat([functional.interpolate(x, scale_factor=2), skip], 1))
        return self.head(x)


def segmentation() -> list[Operands]:
    """Bright against dark, within a disc on an empty background. The loss leaves the background out, as for a scan."""
    torch.manual_seed(0)
    model = UNet()
    optimiser = torch.optim.Adam(model.parameters())
    offsets = torch.arange(SIDE) - SIDE / 2
    disc = offsets[:, None].hypot(offsets) < 0.3 * SIDE

    def loss(images: Tensor) -> Tensor:
        labels = torch.where(disc, images.mean(1) > 0, -1)
        return functional.cross_entropy(model(images * disc), labels, ignore_index=-1)

    *earlier, last = (images[:2] for images, _ in batches())
    for images in earlier:
        optimiser.zero_grad()
        loss(images).backward()
        optimiser.step()
    return record(model, lambda: loss(last))
