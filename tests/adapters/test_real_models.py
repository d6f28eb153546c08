"""Published models, loaded and fed as their users do it, run on convgrad and give PyTorch's results."""

import copy
from collections import Counter
from contextlib import nullcontext

import monai
import nibabel
import numpy as np
import pytest
import torch
from transformers import ResNetForImageClassification
from transformers.models.detr.modeling_detr import replace_batch_norm

import convgrad.torch as ct

TOO_SMALL = "it is too small to gain"


def step_and_calls(way, model, forward):
    """The output and the gradients, and how often each operator ran on convgrad."""
    torch.compiler.reset()
    run = torch.compile(model, backend="convgrad") if way == "backend" else model
    if way == "accelerate":
        ct.accelerate(model)
    with ct.enable() if way == "enable" else nullcontext(), ct.report() as report:
        y = forward(run)
        gradients = torch.autograd.grad(y.square().mean(), list(model.parameters()))
    assert {entry.reason for entry in report.entries} <= {None, TOO_SMALL}, report
    assert not any("conv" in entry.operator for entry in report.entries if entry.reason), report
    calls = Counter()
    for entry in report.entries:
        calls[entry.operator.partition(" ")[0]] += entry.calls * (entry.reason is None)
    return y, torch.cat([gradient.flatten() for gradient in gradients]), calls


def assert_near(found, expected, tolerance):
    assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("way", "operators"),
    [
        ("enable", ["convolution", "convolution_backward", "native_batch_norm"]),
        ("backend", ["resnet_unit", "resnet_unit_grad"]),
        ("accelerate", ["conv", "conv_grad"]),
    ],
)
def test_the_pretrained_resnet_50(way, operators):
    images = torch.randn(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    *expected, _ = step_and_calls(None, copy.deepcopy(model).double(), lambda run: run(images.double()).logits)
    y, gradients, calls = step_and_calls(way, model, lambda run: run(images).logits)
    assert [calls[name] for name in operators] == [53] * len(operators)
    assert_near(y, expected[0], 1e-4)
    assert_near(gradients, expected[1], 1e-2)  # a ReLU that rounding switches changes a gradient by far more than that


def test_it_with_the_frozen_norms_of_detr():
    images = torch.randn(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    with torch.no_grad():
        replace_batch_norm(model)
    *expected, _ = step_and_calls(None, copy.deepcopy(model).double(), lambda run: run(images.double()).logits)
    y, gradients, calls = step_and_calls("backend", model, lambda run: run(images).logits)
    assert calls == {"resnet_unit": 53, "resnet_unit_grad": 53}
    assert_near(y, expected[0], 1e-4)
    assert_near(gradients, expected[1], 1e-2)
    with torch.no_grad():
        assert_near(torch.compile(model, backend="convgrad")(images).logits, expected[0], 1e-4)


@pytest.fixture
def scans(tmp_path):
    """A batch from MONAI's loader."""
    rng, files = np.random.default_rng(0), [{"image": tmp_path / f"{index}.nii"} for index in range(2)]
    for file in files:
        nibabel.save(nibabel.Nifti1Image(rng.random((32, 32, 32), np.float32), np.diag([2, 2, 3, 1])), file["image"])
    steps = monai.transforms.LoadImaged("image", ensure_channel_first=True), monai.transforms.ScaleIntensityd("image")
    return next(iter(monai.data.DataLoader(monai.data.Dataset(files, monai.transforms.Compose(steps)), batch_size=2)))


@pytest.mark.parametrize("way", ["enable", "backend"])
def test_a_monai_network_fed_by_its_loader(way, scans):
    torch.manual_seed(0)
    model, x = monai.networks.nets.UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2), scans["image"]
    *expected, _ = step_and_calls(None, copy.deepcopy(model), lambda run: run(x))
    y, gradients, calls = step_and_calls(way, model, lambda run: run(x))
    layers = Counter(type(layer) for layer in model.modules())
    plain, transposed = layers[torch.nn.Conv3d], layers[torch.nn.ConvTranspose3d]
    if way == "enable":
        assert calls["convolution"] == calls["convolution_backward"] == plain + transposed
    else:  # a transposed layer's dx is a plain convolution
        assert (calls["conv_transpose"], calls["conv"], calls["conv_grad"]) == (transposed, *[plain + transposed] * 2)
        assert calls["prelu"] == calls["prelu_grad"] > 0
    assert type(y) is monai.data.MetaTensor
    assert torch.equal(y.affine, x.affine)
    assert_near(y, expected[0], 1e-4)
    assert_near(gradients, expected[1], 1e-2)
