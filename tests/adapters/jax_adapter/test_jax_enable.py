"""`convgrad.jax.enable`: switching, what stays with XLA, failures, threads, and the structs of the FFI."""

import subprocess
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import convgrad.jax
from convgrad.jax._calls import TARGET
from support.accuracy import assert_equal
from support.machine import STAND_IN, using_instruction_set
from support.processes import python_output

same = partial(lax.conv, window_strides=(1, 1), padding="SAME")
X, W = (
    np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32) for shape in ((4, 32, 24, 24), (32, 32, 3, 3))
)


def test_it_is_switched_on_and_off_for_compiled_functions(lowered):
    compiled = jax.jit(same)

    def runs_on_convgrad():
        compiled(X, W)
        same(X[:1], W)
        return lowered() == ["conv", "conv"]

    assert not runs_on_convgrad()
    convgrad.jax.enable()
    try:
        assert runs_on_convgrad()
        with convgrad.jax.enable("direct"):
            assert runs_on_convgrad()
        assert convgrad.jax.is_enabled()
    finally:
        convgrad.jax.disable()
    assert not convgrad.jax.is_enabled()
    assert not runs_on_convgrad()
    assert TARGET not in compiled.lower(X, W).as_text()
    with pytest.raises(ValueError, match="algorithm is 'fastest'"):
        convgrad.jax.enable("fastest")


def test_direct_and_the_highest_precision_are_exact_on_halves_and_auto_on_whole_numbers():
    exact = np.asarray(same(X / 2, W))
    with convgrad.jax.enable("direct"):
        assert_equal(np.asarray(same(X / 2, W)), exact)
    with convgrad.jax.enable():
        assert_equal(np.asarray(same(X / 2, W, precision="highest")), exact)
        assert not np.array_equal(same(X / 2, W), exact)
        assert_equal(np.asarray(same(X, W)), 2 * exact)


def test_a_wider_result_under_strict_promotion(lowered):
    exact, operands = np.asarray(same(X, W)), [jnp.asarray(each, jnp.bfloat16) for each in (X, W)]
    with convgrad.jax.enable(), jax.numpy_dtype_promotion("strict"):
        assert_equal(np.asarray(same(*operands, preferred_element_type=jnp.float32)), exact)
    assert lowered() == ["conv"]


def test_scan_and_remat(lowered):
    def loss(w):
        return lax.scan(jax.remat(lambda x, w: (jnp.tanh(same(x, w)), None)), X.astype(float), w)[0].sum()

    w = np.stack([W, -W]).astype(float) / 20
    expected = jax.grad(loss)(w)
    with convgrad.jax.enable():
        np.testing.assert_allclose(jax.grad(loss)(w), expected, rtol=1e-9, atol=1e-9)
    assert set(lowered()) == {"conv", "conv_grad"}


def exported(x, w, **options):
    program = jax.export.export(jax.jit(same), **options)(x, w)
    assert TARGET not in program.mlir_module()
    return program


def any_batch():
    return exported(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 32, 24, 24"), X.dtype), W).call(X, W)


def under_a_dot_algorithm():
    with jax.default_matmul_precision("F32_F32_F32"):
        return same(X, W)


LEFT = {
    "a dot algorithm": (under_a_dot_algorithm, "dot algorithm"),
    "integers": (lambda: same(X.astype(np.int32), W.astype(np.int32)), "its types"),
    "four axes": (lambda: lax.conv(X[..., None, None], W[..., None, None], (1,) * 4, "SAME"), "spatial axes"),
    "no axes": (lambda: lax.conv(X[..., 0, 0], W[..., 0, 0], (), "VALID"), "spatial axes"),
    "empty": (lambda: same(X[:0], W), "empty"),
    "export": (lambda: exported(X, W).call(X, W), "exported"),
    "other platforms": (lambda: exported(X, W, platforms=("cpu", "cuda")).call(X, W), "exported"),
    "symbolic shapes": (any_batch, "exported"),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_stays_with_xla(name, lowered):
    run, reason = LEFT[name]
    expected = np.asarray(run())
    with convgrad.jax.enable():
        assert_equal(np.asarray(run()), expected)
    (found,) = lowered()
    assert reason in found


def test_complex_numbers():
    expected = np.asarray(same(X + 1j * X[::-1], W - 2j))
    with convgrad.jax.enable("direct"):
        assert_equal(np.asarray(same(X + 1j * X[::-1], W - 2j)), expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_of_one_device(kind, lowered):
    expected = np.asarray(same(X, W))
    mesh = jax.make_mesh((1,), ("batch",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    with convgrad.jax.enable("direct"), jax.set_mesh(mesh):
        assert_equal(np.asarray(jax.jit(same)(jax.device_put(X, jax.P()), W)), expected)
        assert lowered() == ["conv"]
        y = jax.jit(
            partial(
                lax.conv_general_dilated, **same.keywords, out_sharding=jax.P("batch") if kind == "Explicit" else None
            )
        )(jax.device_put(X, jax.P("batch")), W)
        assert_equal(np.asarray(y), expected)


START = """
    import logging, os, sys
    import jax, numpy as np, convgrad.jax
    from jax import lax

    def same(x, w):
        return lax.conv(x, w, (1, 1), "SAME")

    x, w = np.ones((4, 32, 40, 40), np.float32), np.ones((32, 32, 3, 3), np.float32)
"""


def test_several_devices():
    program = """
    jax.config.update("jax_num_cpu_devices", 2)
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("convgrad.jax").setLevel(logging.INFO)
    convgrad.jax.enable("direct")
    mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
    results = [
        jax.jit(same)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch"))), w),
        jax.shard_map(lambda x: same(x, w), mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))(x),
        jax.pmap(same, in_axes=(0, None))(x.reshape(2, 2, 32, 40, 40), w),
        same(jax.device_put(x, jax.devices()[1]), w),
    ]
    print([int(np.max(y)) for y in results])
    """
    *messages, results = python_output(START + program).splitlines()
    assert results == "[288, 288, 288, 288]"
    assert len(messages) == 3
    assert all("stays with XLA: it is sharded" in message for message in messages)


def test_it_starts_no_threads_and_calls_no_python():
    program = """
    same(x, w).block_until_ready()
    convgrad.jax.enable()
    run = jax.jit(lambda x, w: [same(x + index, w) for index in range(4)]).lower(x, w).compile()
    before = set(os.listdir("/proc/self/task"))
    jax.block_until_ready([run(x, w) for _ in range(5)])
    print(set(os.listdir("/proc/self/task")) - before, "callback" in run.as_text())
    """
    assert python_output(START + program, OMP_NUM_THREADS="7") == "set() False"


def test_threads_switch_and_convolve():
    program = """
    from concurrent.futures import ThreadPoolExecutor

    def work(algorithm):
        with convgrad.jax.enable(algorithm):
            return float(same(x, w).max())

    with ThreadPoolExecutor(4) as pool:
        print(set(pool.map(work, ["auto", "direct"] * 20)), convgrad.jax.is_enabled())
    """
    assert python_output(START + program) == "{288.0} False"


def test_a_serialized_executable_needs_only_the_import(tmp_path):
    start = f"""
    import pickle, pathlib
    from jax.experimental import serialize_executable
    file = pathlib.Path({str(tmp_path / "program")!r})
    """
    save = """
    convgrad.jax.enable()
    run = jax.jit(same).lower(x, w).compile()
    print(convgrad.jax._calls.TARGET in run.as_text())
    file.write_bytes(pickle.dumps(serialize_executable.serialize(run)))
    """
    load = "print(serialize_executable.deserialize_and_load(*pickle.loads(file.read_bytes()))(x, w).max())"
    assert [python_output(START + start + program) for program in (save, load)] == ["True", "288.0"]


def test_a_failed_allocation_is_an_exception():
    program = """
    import resource
    convgrad.jax.enable()
    x, w = jax.numpy.ones((1, 2048, 4, 4)), jax.numpy.ones((2048, 2048, 3, 3))
    run = jax.jit(same).lower(x, w).compile()
    jax.block_until_ready((x, w))
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 20), limits[1]))
    try:
        run(x, w).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print("bytes of scratch" in str(error))
    resource.setrlimit(resource.RLIMIT_AS, limits)
    print(round(float(run(x, w).max())))
    """
    assert python_output(START + program).split() == ["True", str(9 * 2048)]


@pytest.mark.parametrize(
    ("change", "words"), [({}, None), ({2: 0}, "groups is 0"), ({3: 9}, "does not fit"), ({19: 6}, "does not fit")]
)
def test_a_refusal_is_an_exception(change, words):
    views = [0, 1, 1, 5, 0, 0, 5, 5, 1, 0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 5, 0, 0, 5, 5, 1, 0, 0]
    plan = np.array([0, 0, 1, 3, *[1] * 6, *[0] * 6, *views], np.int64)
    plan[list(change)] = list(change.values())
    call = partial(
        jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct((5,), float)), np.arange(5.0), np.full(1, 2.0), plan=plan
    )
    with convgrad.jax.enable():
        if words is None:
            assert call().tolist() == [0, 2, 4, 6, 8]
        else:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
                call().block_until_ready()


def test_an_unknown_jax_is_refused(monkeypatch, tmp_path):
    (header := tmp_path / "xla/ffi/api/c_api.h").parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 1\n")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    with pytest.raises(RuntimeError, match="major version 1 of XLA's FFI; expected 0"):
        convgrad.jax.enable()
    assert not convgrad.jax.is_enabled()


# Ours, theirs, and the fields, as "ours=theirs" where the names differ.
STRUCTS = [
    ("XlaVersion", "Api_Version", "struct_size major_version minor_version"),
    ("XlaMetadata", "Metadata", "api_version traits"),
    ("XlaExtension", "Metadata_Extension", "type=extension_base.type metadata"),
    ("XlaErrorRequest", "Error_Create_Args", "message errc"),
    ("XlaErrorRelease", "Error_Destroy_Args", "error"),
    ("XlaTask", "ThreadPool_Schedule_Args", "ctx task data"),
    ("XlaThreadQuery", "ThreadPool_NumThreads_Args", "ctx num_threads"),
    ("XlaApi", "Api", "api_version create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy"),
    ("XlaApi", "Api", "schedule=XLA_FFI_ThreadPool_Schedule count_threads=XLA_FFI_ThreadPool_NumThreads"),
    ("XlaBuffer", "Buffer", "dtype data rank dims"),
    ("XlaBuffers", "Args", "size buffers=args"),
    ("XlaBuffers", "Rets", "size buffers=rets"),
    ("XlaArray", "Array", "dtype size data"),
    ("XlaAttributes", "Attrs", "size types attrs"),
    ("XlaFrame", "CallFrame", "extension_start api ctx args rets attrs"),
]
CONSTANTS = {"METADATA_EXTENSION": "Extension_Metadata", "ARRAY_ATTRIBUTE": "AttrType_ARRAY"}
CONSTANTS |= {name: f"Error_Code_{name}" for name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")}
CONSTANTS |= {name: f"DataType_{name}" for name in ("S64", "F16", "F32", "F64", "BF16")}


def test_the_structs_are_those_of_jaxlib():
    facts = [f"(int)XLA_{ours} == (int)XLA_FFI_{theirs}" for ours, theirs in CONSTANTS.items()]
    for ours, theirs, fields in STRUCTS:
        for mine, _, its in (field.partition("=") for field in fields.split()):
            facts.append(f"offsetof({ours}, {mine}) == offsetof(XLA_FFI_{theirs}, {its or mine})")
            facts.append(f"sizeof((({ours} *)0)->{mine}) == sizeof(((XLA_FFI_{theirs} *)0)->{its or mine})")
    source = '#include "xla/ffi/api/c_api.h"\n#include "xla_ffi.h"\n'
    source += "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    folders = jax.ffi.include_dir(), Path(__file__).parents[3] / "pyx/convgrad/jax"
    command = ["cc", "-xc", "-fsyntax-only", *[f"-I{folder}" for folder in folders], "-"]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("precision", "algorithm"), [(None, "fast"), ("highest", "direct")])
def test_fast_takes_integers_unless_the_highest_precision_is_asked_for(precision, algorithm, rng):
    x, w = rng.standard_normal((3, 192, 14, 14), np.float32), rng.standard_normal((256, 192, 1, 1), np.float32)
    with using_instruction_set(STAND_IN), convgrad.jax.enable("fast"):
        y = np.asarray(jax.lax.conv(x, w, (1, 1), "VALID", precision=precision))
        matching = [name for name in ("fast", "direct") if np.array_equal(y, convgrad.conv(x, w, algorithm=name))]
    assert matching == [algorithm]
