"""Training with algorithm="fast" beside "auto": the time of a step of pretrained networks, and where whole runs end."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import ResNetForImageClassification, Wav2Vec2Model

import convgrad
from benchmarks.measure.checks import largest_relative_error
from benchmarks.measure.machine import core_count
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.suites.real_zeros import LOSS_TOLERANCE, timed_step
from benchmarks.workloads.photographs import PHOTOGRAPHS, RESNET_50, batches, first_crops
from convgrad._cpu.conv import chooser

Loss = Callable[[], Tensor]
Outcome = tuple[float, float]  # the loss and the accuracy on held-out data

WAV2VEC2 = "facebook/wav2vec2-base-960h"
SOUNDS = 4, 4 * 16_000  # the batch, and the samples of each
SEEDS = range(5)
HELD_OUT_BATCHES = 5
FORCED = "integers in every layer"
EXAMPLES = Path(__file__).parents[2] / "examples"


def _compile(model: nn.Module, algorithm: str) -> None:
    torch.set_num_threads(core_count())
    model.compile(backend="convgrad", options={"algorithm": algorithm})


# ---- The time of a step


def _resnet_50(has_live_norms: bool) -> tuple[nn.Module, Loss]:
    images, labels = first_crops(16)
    model = ResNetForImageClassification.from_pretrained(RESNET_50).train(has_live_norms)
    return model, lambda: model(images, labels=labels).loss


def _speech_encoder() -> tuple[nn.Module, Loss]:
    """The convolutions of wav2vec2, on white noise."""
    model, sounds = Wav2Vec2Model.from_pretrained(WAV2VEC2).feature_extractor, torch.randn(SOUNDS)
    return model.eval(), lambda: model(sounds).square().mean()  # in training mode it also asks for the sounds' gradient


NETWORKS: dict[str, Callable[[], tuple[nn.Module, Loss]]] = {
    "ResNet-50, live batch norms": partial(_resnet_50, True),
    "ResNet-50, frozen batch norms": partial(_resnet_50, False),
    "wav2vec2's feature encoder": _speech_encoder,
}


def _prepare_step(network: str, algorithm: str) -> TimedCall:
    torch.manual_seed(0)
    model, find_loss = NETWORKS[network]()
    _compile(model, algorithm)
    return timed_step(model, find_loss)


def steps(options: Options) -> Iterator[Case]:
    for network in NETWORKS:
        auto = Contender("auto", partial(_prepare_step, network, "auto"), "baseline")
        fast = Contender("fast", partial(_prepare_step, network, "fast"), rivals=(auto.name,))
        yield Case(network, "a step", [auto, fast], Check([auto], largest_relative_error, LOSS_TOLERANCE))


# ---- Where a run ends


def _train_digits(algorithm: str, seed: int) -> Outcome:
    """The network of `make demo`, which names no algorithm. None of its layers is wide enough to choose integers."""
    sys.path.append(str(EXAMPLES))
    import digits
    from resnet import ResNet

    for name in ("conv", "conv_grad", "resnet_unit"):
        setattr(convgrad, name, partial(getattr(convgrad, name), algorithm="auto" if algorithm == "auto" else "fast"))
    chooser.force("int16 channel lanes" if algorithm == FORCED else None)
    rng = np.random.default_rng(seed)
    training, held_out = digits.load(rng)
    network = ResNet(rng, digits.CLASSES)
    digits.train(network, training, held_out, rng)
    return digits.evaluate(network, held_out)


def _fine_tune(algorithm: str, seed: int) -> Outcome:
    """ResNet-50 learns which photograph a crop comes from. The seed draws its new head, and orders the batches."""
    torch.manual_seed(seed)
    model = ResNetForImageClassification.from_pretrained(
        RESNET_50, num_labels=len(PHOTOGRAPHS), ignore_mismatched_sizes=True
    )
    _compile(model.train(), algorithm)
    optimiser, data = torch.optim.SGD(model.parameters(), lr=3e-3, momentum=0.9), list(batches())
    held_out, training = data[:HELD_OUT_BATCHES], data[HELD_OUT_BATCHES:]
    for _epoch in range(2):
        for index in torch.randperm(len(training)):
            images, labels = training[index]
            optimiser.zero_grad()
            model(images, labels=labels).loss.backward()
            optimiser.step()
    images, labels = map(torch.cat, zip(*held_out, strict=True))
    with torch.no_grad():
        found = model.eval()(images, labels=labels)
    return float(found.loss), float((found.logits.argmax(1) == labels).float().mean())


def _prepare_runs(train: Callable[[str, int], Outcome], algorithm: str) -> TimedCall:
    """Nothing is left to time."""
    found = np.array([train(algorithm, seed) for seed in SEEDS])
    return TimedCall(lambda: found, inspect=lambda: found)


def _spreads(race: Race) -> Figures:
    figures: Figures = {}
    for label, entry in race.finishers.items():
        losses, accuracies = entry.inspect().T
        figures[f"{label}: loss"] = f"{losses.mean():.4f} ({losses.min():.4f} to {losses.max():.4f})"
        figures[f"{label}: accuracy"] = f"{accuracies.mean():.1%} ({accuracies.min():.1%} to {accuracies.max():.1%})"
    return figures


def _distance_in_spreads(found: np.ndarray, expected: np.ndarray) -> float:
    """Of the mean loss from the middle of the range of the reference's losses. At either end of that it is 1."""
    least, most = expected[:, 0].min(), expected[:, 0].max()
    return float(abs(2 * found[:, 0].mean() - least - most) / (most - least))


def outcomes(options: Options) -> Iterator[Case]:
    for name, train, algorithms in ("digits", _train_digits, ("fast", FORCED)), ("ResNet-50", _fine_tune, ("fast",)):
        auto = Contender("auto", partial(_prepare_runs, train, "auto"), "baseline")
        others = [Contender(algorithm, partial(_prepare_runs, train, algorithm)) for algorithm in algorithms]
        yield Case(name, f"{len(SEEDS)} seeds", [auto, *others], Check([auto], _distance_in_spreads, 1), _spreads)
