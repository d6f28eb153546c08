"""The speed-ups that convgrad aims for over groups of cases. A single case's target is a figure of that case."""

from dataclasses import dataclass

from benchmarks.measure.results import FASTEST_PEER


@dataclass(frozen=True)
class Target:
    mean: float = 0  # geometric
    worst: float = 0
    share_of_limit: float = 0  # in percent, as a geometric mean

    def __str__(self) -> str:
        parts = {"mean": self.mean, "worst": self.worst, "limit": self.share_of_limit}
        return ", ".join(f"{name} {value:g}" for name, value in parts.items() if value)


PEERS = f"convgrad vs {FASTEST_PEER}"
RUNTIMES = f"backend vs {FASTEST_PEER}"
ONE_THREAD = "convgrad vs 1 thread"
AUTO = "fast vs auto"
DENSE_SUM = "convgrad vs dense sum"

# By the suite, the group or tag, and the comparison.
TARGETS = {
    ("layers", "conv_grad", PEERS): Target(3.0, 1.1),
    ("layers", "conv_grad, 3x3", PEERS): Target(2.0),
    ("layers", "conv_grad, depthwise", PEERS): Target(6.0),
    ("layers", "conv_grad, other", PEERS): Target(1.8),
    ("layers", "conv", PEERS): Target(1.9, 0.95),
    ("layers", "fused unit, both passes", PEERS): Target(2.0, 1.3),
    ("layers", "fused unit, both passes", "convgrad vs torch.compile"): Target(1.4, 1.0),
    ("layers", "vol2col", PEERS): Target(2.0, 1.0),
    ("layers", "col2vol", PEERS): Target(3.5, 1.3),
    ("layers", "prelu_grad", PEERS): Target(5.0, 1.0),
    ("layers", "slice_grad", PEERS): Target(1.1, 1.0),
    ("float64", "conv_grad", PEERS): Target(3.0, 1.0),
    ("bfloat16", "conv_grad", PEERS): Target(2.6, 1.0),
    ("avx2", "conv_grad", PEERS): Target(2.0, 0.9),
    ("held_out", "conv_grad", PEERS): Target(3.2, 1.0),
    ("held_out", "conv", PEERS): Target(1.9, 0.95),
    ("threads", "conv_grad", ONE_THREAD): Target(1.8),
    ("threads", "conv_grad, batch 1", ONE_THREAD): Target(1.8),
    ("threads", "conv", ONE_THREAD): Target(1.8),
    ("threads", "conv, batch 1", ONE_THREAD): Target(1.8),
    ("survey", "conv", PEERS): Target(worst=0.7),
    ("survey", "conv_grad", PEERS): Target(worst=0.7),
    ("zeros", "0% of zeros", DENSE_SUM): Target(worst=0.97),
    ("zeros", "20% of zeros", DENSE_SUM): Target(worst=0.97),
    ("zeros", "35% of zeros", DENSE_SUM): Target(worst=0.97),
    ("zeros", "50% of zeros", DENSE_SUM): Target(1.3, 0.97),
    ("zeros", "70% of zeros", DENSE_SUM): Target(1.9, 0.97),
    ("real_zeros", "inference", "backend vs dense sum"): Target(1.3),
    ("real_zeros", "training, frozen batch norms", "backend vs dense sum"): Target(1.3),
    ("real_zeros", "training, live batch norms", "backend vs dense sum"): Target(1.15),
    ("fast_layers", "wide 1x1 and strided", AUTO): Target(1.3),  # with VNNI, 1.6
    ("fast_layers", "all kinds", AUTO): Target(worst=0.97),
    ("fast_layers", "all kinds at batch 1", AUTO): Target(worst=0.97),
    ("fast_steps", "ResNet-50, live batch norms", AUTO): Target(1.2),  # with VNNI, 1.35
    ("fast_steps", "wav2vec2's feature encoder", AUTO): Target(1.2),  # likewise
    ("frozen_norms", "training, DETR's frozen norms", "backend vs BatchNorm2d.eval()"): Target(1.0),
    ("runtimes", "ResNet-18, batch 1", RUNTIMES): Target(1.2),
    ("runtimes", "ResNet-18, batch 16", RUNTIMES): Target(1.4),
    ("runtimes", "ResNet-50, batch 1", RUNTIMES): Target(1.2),
    ("runtimes", "ResNet-50, batch 16", RUNTIMES): Target(1.3),
    ("norms", "normalize, both passes", PEERS): Target(2.0),
    ("paddle", "others", "enable vs stock"): Target(3.0, 1.0),
    ("dask", "conv", "chunks vs whole array"): Target(worst=0.7),
    ("dask", "conv_transpose", "chunks vs whole array"): Target(worst=0.7),
    ("dask", "conv_grad", "chunks vs whole array"): Target(worst=0.7),
    ("gpu", "vol2col", PEERS): Target(1.0, share_of_limit=80),
    ("gpu", "col2vol", PEERS): Target(1.0, share_of_limit=80),
    ("gpu", "prelu_grad", PEERS): Target(1.0, share_of_limit=80),
    ("gpu", "slice_grad", PEERS): Target(1.0, share_of_limit=80),
    ("gpu", "normalize", PEERS): Target(1.0, share_of_limit=80),
    ("gpu", "fused unit, forward", PEERS): Target(1.2),
    ("gpu", "depthwise conv_grad", PEERS): Target(1.5),
    ("gpu", "dense conv_grad", PEERS): Target(0.6),
}
