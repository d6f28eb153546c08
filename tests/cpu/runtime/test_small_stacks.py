"""Workers whose stacks are as small as OpenMP allows."""

import pytest

from support.processes import python_output

EVERY_KERNEL = """
    import hashlib
    import numpy as np
    import convgrad
    from convgrad._cpu.conv import chooser
    from convgrad._cpu.runtime import cores, processor, team
    from support.arrays import BFLOAT16, FLOAT32, FLOAT64, LAYOUTS, Storage, normals
    from support.c_calls import OPERATIONS, table_call
    from support.layers import FAMILY_LAYERS, Layer

    def results_of(layer, dtype, order):
        x, dy = (Storage(order).place(normals(rng, shape, dtype)) for shape in (layer.x, layer.y))
        w, bn = normals(rng, layer.w, dtype), convgrad.BatchNorm.identity(layer.w[0])
        y, saved = convgrad.resnet_unit(x, w, bn, z=dy, **layer.options)
        yield from (y, *convgrad.resnet_unit_grad(saved, dy))
        y, saved = convgrad.resnet_unit(x, w, bn, z=dy, act="gelu", **layer.options)
        yield from convgrad.resnet_unit_grad(saved, dy)
        for norm in bn, convgrad.GroupNorm(bn.scale, bn.bias, 1):
            yield from convgrad.normalize_grad(convgrad.normalize(y, norm, z=dy, act="silu")[1], dy)
        x = x.copy(order="K")
        x[0, 0, ..., 3], x[-1, 0, ..., 9] = np.inf, 1e6
        yield convgrad.resnet_unit(x, w, bn, mode="infer", **layer.options)[0]
        yield from convgrad.conv_grad(x, w, dy, wrt=("x", "w", "bias"), **layer.options)
        chooser.force("int16 channel lanes")
        yield convgrad.conv(x, w, algorithm="fast", **layer.options)
        yield from convgrad.conv_grad(np.ones_like(x), w, dy, algorithm="fast", **layer.options)
        chooser.force(None)

    rng, digest = np.random.default_rng(0), hashlib.sha256()
    cores.set_caller_threads(3)  # a count that is kept however busy the cores are
    for name in processor.instruction_sets():
        processor.use_instruction_set(name)
        results = [array for each in OPERATIONS for array in table_call(each, scale=3).expected.values()]
        for layer in (*FAMILY_LAYERS.values(), Layer((8, 256, 14, 14), (64, 256, 3, 3), padding=1)):
            for dtype in (FLOAT32, FLOAT64, BFLOAT16):
                results += [result for order in LAYOUTS for result in results_of(layer, dtype, order)]
        digest.update(b"".join(result.tobytes() for result in results))
    print(team.last_team_size(), digest.hexdigest())
"""


@pytest.mark.no_sanitizer
def test_every_kernel_runs_on_the_smallest_stack():
    size, digest = python_output(EVERY_KERNEL, OMP_STACKSIZE="16K").split()
    assert size == "3"
    assert digest == python_output(EVERY_KERNEL).split()[1]
