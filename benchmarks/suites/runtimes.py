"""Inference of pretrained ResNets on photographs: the backend on the model as it is written, against ONNX Runtime and
OpenVINO on its export. All compute in float32."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from transformers import ResNetForImageClassification

from benchmarks.measure.checks import Array, largest_relative_error
from benchmarks.measure.machine import core_count
from benchmarks.measure.results import FASTEST_PEER
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.photographs import RESNET_18, RESNET_50, first_crops
from benchmarks.workloads.torch_networks import Borrowed

MODELS = {"ResNet-18": RESNET_18, "ResNet-50": RESNET_50}
BATCHES = (1, 16)
CONVERTED = "converted backend"  # on the model and images that the user has put in channels-last memory
TOLERANCE = 1e-4


def _load(model_name: str, batch: int) -> tuple[nn.Module, Tensor]:
    torch.set_num_threads(core_count())
    return Borrowed(ResNetForImageClassification.from_pretrained(model_name)).eval(), first_crops(batch)[0]


def _exported(model: nn.Module, images: Tensor) -> bytes:
    """For these fixed sizes, with the norms folded into the filters."""
    return bytes(torch.onnx.export(model, (images,), verbose=False).model_proto.SerializeToString())


def _in_pytorch(model_name: str, batch: int, name: str) -> TimedCall:
    model, images = _load(model_name, batch)
    if name == CONVERTED:
        model, images = (each.to(memory_format=torch.channels_last) for each in (model, images))
    run = model if name == "stock" else torch.compile(model, backend="convgrad")
    infer = torch.no_grad()(lambda: run(images).numpy())
    infer()  # which compiles
    return TimedCall(infer)


def _in_onnx_runtime(model_name: str, batch: int) -> TimedCall:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model, images = _load(model_name, batch)
    options = onnxruntime.SessionOptions()  # which has every optimisation of the graph by default
    options.intra_op_num_threads = core_count()
    session = onnxruntime.InferenceSession(_exported(model, images), options)
    return TimedCall(partial(session.run, None, {session.get_inputs()[0].name: images.numpy()}))


def _in_openvino(model_name: str, batch: int, streams: int) -> TimedCall:
    """Each stream takes an equal part of the batch, and of the cores."""
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # its import would be reported to its makers
    import openvino

    model, images = _load(model_name, batch)
    parts, core = images.chunk(streams), openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": core_count(), "NUM_STREAMS": streams}
    compiled = core.compile_model(core.read_model(_exported(model, parts[0])), "CPU", settings)
    requests = [compiled.create_infer_request() for _ in parts]

    def infer() -> Array:
        for request, part in zip(requests, parts, strict=True):
            request.start_async([part.numpy()], share_inputs=True)
        for request in requests:
            request.wait()
        return np.concatenate([request.get_output_tensor().data for request in requests])

    return TimedCall(infer)


def cases(options: Options) -> Iterator[Case]:
    for (label, model_name), batch in product(MODELS.items(), BATCHES):
        in_pytorch = partial(partial, _in_pytorch, model_name, batch)
        stock = Contender("stock", in_pytorch("stock"), "baseline")
        peers = [Contender("ONNX Runtime", partial(_in_onnx_runtime, model_name, batch), "peer")]
        for streams in sorted({1, options.threads if batch % options.threads == 0 else 1}):
            prepare = partial(_in_openvino, model_name, batch, streams)
            peers.append(Contender("OpenVINO", prepare, "peer", form=f"{streams} streams"))
        converted = Contender(CONVERTED, in_pytorch(CONVERTED), "baseline")
        ours = Contender("backend", in_pytorch("backend"), rivals=(FASTEST_PEER, CONVERTED, stock.name))
        check = Check([stock], largest_relative_error, TOLERANCE)
        yield Case(f"{label}, batch {batch}", model_name, [*peers, stock, converted, ours], check)
