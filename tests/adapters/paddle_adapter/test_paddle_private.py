"""What the adapter assumes of Paddle's library, and what it does with a Paddle that is otherwise."""

import re
import subprocess
from importlib.metadata import requires
from pathlib import Path

import paddle
import pytest

import convgrad.paddle
from convgrad.paddle._kernels import KERNELS
from convgrad.paddle._mangling import stock_symbols
from support.processes import python_output

# Two signatures are alike if each pair of types is passed alike: as pointers, or as values of one kind and size.
DECLARATIONS = """
#include <type_traits>
#include "paddle/common/enforce.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/capi/include/c_kernel_registry.h"
#include "paddle/phi/capi/include/c_tensor.h"
namespace ours {
#include "paddle_capi.h"
}
template <class T> using Passed = std::conditional_t<std::is_pointer_v<T>, void *,
    std::conditional_t<std::is_enum_v<T>, int, std::conditional_t<std::is_same_v<T, ours::PD_List>, PD_List, T>>>;
template <class R, class... A> auto passed(R (*)(A...)) -> Passed<R> (*)(Passed<A>...);
#define CHECK(result, name, ...) \\
    static_assert(std::is_same_v<decltype(passed(&name)), decltype(passed(ours::PaddleApi().name))>, #name);
PADDLE_C_FUNCTIONS(CHECK)
static_assert(sizeof(ours::PD_List) == sizeof(PD_List) && offsetof(ours::PD_List, data) == offsetof(PD_List, data));
static_assert(ours::PD_EXCEPTION_BYTES >= sizeof(common::enforce::EnforceNotMet));
static_assert(sizeof(ours::PD_ErrorSummary) == sizeof(common::ErrorSummary));
static_assert(offsetof(ours::PD_ErrorSummary, message) == offsetof(common::ErrorSummary, msg_));
static_assert(ours::PD_MAX_RANK == common::DDim::kMaxRank);
"""


def test_the_declarations_are_those_of_paddles_headers():
    folder = Path(__file__).parents[3] / "pyx/convgrad/paddle"
    constants = set(re.findall(r"\b(PD_[A-Z0-9_]+) = ", (folder / "paddle_capi.h").read_text("utf-8")))
    source = DECLARATIONS + "using namespace common;\n"
    for name in constants - {"PD_EXCEPTION_BYTES", "PD_MAX_RANK"}:
        theirs = name if name.startswith("PD_ARG_") else name.removeprefix("PD_")
        source += f'static_assert(int(ours::{name}) == int({theirs}), "{name}");\n'
    folders = folder, paddle.sysconfig.get_include(), Path(paddle.sysconfig.get_include(), "third_party")
    command = ["c++", "-xc++", "-std=c++17", "-fsyntax-only", "-fno-access-control", "-w", "-"]
    process = subprocess.run(command + [f"-I{each}" for each in folders], input=source, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_a_symbol_spells_its_kernels_signature():
    (prelu_grad,) = (kernel for kernel in KERNELS if kernel.name == "prelu_grad")
    spelled = subprocess.check_output(["c++filt", *stock_symbols(prelu_grad, "float64")], text=True).splitlines()
    assert all("phi::PReluGradKernel<double, phi::CPUContext>" in line for line in spelled)
    assert spelled[0].endswith("::Compute(phi::KernelContext*)")
    assert re.search(r"::VariadicCompute\(phi::DeviceContext const&.*(, phi::DenseTensor\*){2}\)$", spelled[1])


@pytest.mark.parametrize("version", ["2.6.2", "3.4.0", "4.0.0rc1", "0.0.0"])
def test_an_unknown_version_is_refused(version, monkeypatch):
    (extra,) = (line for line in requires("convgrad") if line.startswith("paddlepaddle"))
    assert set(re.findall(r"[<>=]+[\d.]+", extra)) == {">=3.0", "<3.4"}
    monkeypatch.setattr(paddle, "__version__", version)
    with pytest.raises(RuntimeError, match=f"convgrad.paddle needs paddle 3.0 to 3.3; this is paddle {version}"):
        convgrad.paddle.enable()
    assert not convgrad.paddle.is_enabled()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("paddle.__version__ = '3.4.0'", "needs paddle 3.0 to 3.3"),
        ("paddle.__file__ = '/nowhere/__init__.py'", "libphi_core.so: cannot open"),
        ("hidden = 'PD_TensorSetDims'", "undefined symbol: hidden"),
        ("hidden = 'BatchNormGradKernelId'", "undefined symbol: _ZN3phi10KernelImpl"),
    ],
    ids=["version", "library", "function", "last kernel"],
)
def test_a_refused_paddle_gets_no_kernel(damage, message):
    source = f"""
        import ctypes
        import paddle

        hidden, find = "nothing", ctypes.CDLL.__getitem__
        ctypes.CDLL.__getitem__ = lambda library, name: find(library, name.replace(hidden, "hidden"))
        {damage}
        import convgrad.paddle

        try:
            convgrad.paddle.enable()
        except RuntimeError as error:
            print(error)
        convgrad.paddle._dispatch.set_algorithm("auto")
        with convgrad.paddle.report() as report:
            paddle.nn.Conv2D(1, 1, 1)(paddle.ones([1, 1, 2, 2]))
        print(convgrad.paddle.is_enabled(), report.entries)
    """
    error, state = python_output(source).splitlines()
    assert message in error
    assert state == "False []"
