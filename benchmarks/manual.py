"""What `python -m benchmarks manual` measures: the cases of docs/performance.md, which together take about an hour."""

from dataclasses import replace

from benchmarks.measure.suite import Options

_SWITCHES = "stock", "enable", "backend, first"  # the backend needs no conversion to channels last

# By suite, in the order of the page.
_CHOICES = {
    "torch_training": Options(rounds=5, contenders=_SWITCHES),
    "torch_inference": Options(pattern=": (3-D U-Net|MobileNetV2|small ResNet)", contenders=_SWITCHES),
    "real_zeros": Options(rounds=5, pattern="training.*: channels last"),
    "runtimes": Options(rounds=5, contenders=("stock", "ONNX Runtime", "OpenVINO", "backend")),
    "jax": Options(rounds=5, pattern="^training|inference: (MNIST|ResNet)"),
    "paddle": Options(pattern=": (ResNet-18|MobileNetV2|V-Net|ShuffleNetV2)", contenders=("stock", "enable")),
    "layers": Options(rounds=5, contenders=("convgrad", "direct", "torch", "paddle", "jax", "numpy")),
    "float64": Options(rounds=3),
    "norms": Options(rounds=9),
    "tiny": Options(),
    "survey": Options(seeds=range(20_000, 20_200)),
    "zeros": Options(pattern="^(0|50|70)% "),
    "fast_layers": Options(pattern="^wide"),
    "fast_steps": Options(rounds=7, pattern="live|wav2vec2"),
    "ndimage": Options(rounds=3, pattern="^(uint8|float32|float64): 1024x1024 with (3x3|9x9|31x31)"),
    "filters": Options(rounds=5),
    "dask": Options(pattern="^conv: (16 to 16|1 to 1, 3³ on 384)"),
}


def options_by_suite(threads: int) -> dict[str, Options]:
    return {suite: replace(options, threads=threads) for suite, options in _CHOICES.items()}
