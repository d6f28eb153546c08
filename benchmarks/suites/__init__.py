"""Every suite, by name. To add one, write a function that yields its cases, and give it a line here."""

from functools import partial

from benchmarks.measure.suite import DEFAULT_ALLOCATOR, KEEP_FREED_MEMORY, Suite

FORCED_AVX2 = {
    "CONVGRAD_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

_short_turns = partial(Suite, turn_seconds=0.01)  # for suites of hundreds of cases
# Whole programs are timed as their users run them.
_programs = partial(Suite, environment=DEFAULT_ALLOCATOR, fresh_processes=True, turn_seconds=0.1, timeout_seconds=1800)
_gpu = partial(Suite, in_this_process=True, in_all=False)

SUITES = {
    "layers": Suite("every operation in float32, against PyTorch, Paddle, JAX and NumPy", "layers:in_float32"),
    "float64": Suite("conv_grad in float64, against PyTorch", "layers:in_float64"),
    "bfloat16": Suite("conv_grad in bfloat16, against PyTorch", "layers:in_bfloat16"),
    "avx2": Suite("conv_grad with AVX2 on both sides", "layers:on_avx2", environment=KEEP_FREED_MEMORY | FORCED_AVX2),
    "held_out": Suite("conv and conv_grad on layers kept out of the tuning", "layers:held_out", in_all=False),
    "tiny": Suite("the cost of a call", "layers:tiny"),
    "threads": Suite("all threads against one, on compute-bound layers", "layers:threads"),
    "scaling": Suite("ten times the batch or the volume", "layers:scaling"),
    "tasks": Suite("the tasks that a call has for 64 threads", "planner:tasks"),
    "many_cores": Suite("a model of teams of 8 to 64 threads, at batch 32", "many_cores:cases", in_all=False),
    "survey": _short_turns("random layers against PyTorch", "survey:cases", timeout_seconds=60),
    "variants": _short_turns("the chosen kernel against each other, on those layers", "planner:variants", in_all=False),
    "recordings": _short_turns("operands of real training steps against normal ones", "locality:recorded", rounds=41),
    "hostile": _short_turns('"auto" against "direct" on uneven and non-finite data', "locality:hostile"),
    "zeros": _short_turns("1x1 and strided layers with zeros against the dense sum", "zeros:cases", rounds=9),
    "ndimage": Suite("convgrad.ndimage against SciPy's, in six types", "filters:ndimage_types"),
    "filters": Suite("images, volumes and signals against OpenCV and SciPy", "filters:cases"),
    "borders": Suite("each padding mode against zeros", "borders:cases"),
    "norms": Suite("normalize against PyTorch's operators, and the cost of enable", "norms:cases", rounds=25),
    "torch_training": _programs("training steps of PyTorch networks", "torch_steps:training", rounds=9),
    "torch_inference": _programs("those networks at batch 1", "torch_steps:inference", rounds=9),
    "fine_tune": _programs("fine-tuning a pretrained ResNet-50, with its losses", "fine_tune:cases"),
    "real_zeros": _programs("that network on photographs, with and without skipping zeros", "real_zeros:cases"),
    "frozen_norms": _programs("training it with DETR's norms, against PyTorch's", "real_zeros:frozen_norms"),
    "fast_layers": _short_turns('algorithm="fast" against "auto" on single layers', "fast_layers:cases", rounds=9),
    "fast_steps": _programs("the same on training steps of pretrained networks", "fast_training:steps", rounds=9),
    "fast_outcomes": _programs("where training ends under each", "fast_training:outcomes", rounds=1, in_all=False),
    "runtimes": _programs("pretrained ResNets against ONNX Runtime and OpenVINO", "runtimes:cases", turn_seconds=0.5),
    "jax": _programs("training and inference of Flax networks", "jax_steps:cases"),
    "paddle": _programs(
        "training steps of Paddle networks", "paddle_steps:cases", rounds=5, turn_seconds=1.0, sets_threads=False
    ),
    "dask": _programs("convgrad.dask against the whole array", "dask_chunks:cases", rounds=5, sets_threads=False),
    "jobs": _programs("importing, sharing cores and Ctrl-C", "jobs:cases", sets_threads=False),
    "gpu": _gpu("the GPU kernels against PyTorch with cuDNN", "gpu_race:cases", rounds=5, turn_seconds=0),
    "gpu_model": _gpu("their traffic and occupancy, from the emulator and nvcc", "gpu_model:kernels"),
    "gpu_host": _gpu("the host's time for a repeated call, on the emulator", "gpu_model:host_times"),
}
