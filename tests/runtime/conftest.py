import contextlib
import runpy
import sys
import textwrap
import warnings

import pytest
import torch

import gradlint

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        real = ["cpu", pytest.param("cuda", marks=NO_CUDA)]
        devices = ["sim"] if metafunc.config.getoption("simdevice") else real
        metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture
def device(request):
    yield request.param
    simdevice = sys.modules.get("simdevice")
    if simdevice and simdevice.asserted():
        simdevice.asserted(0)
        pytest.fail("a device-side assert was triggered")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def trace_source(tmp_path):
    """Traces a script in this process. `raises` names the exception that it must end in."""

    def trace(source, raises=None, **options):
        script = tmp_path / f"script{len(list(tmp_path.iterdir()))}.py"
        script.write_text(textwrap.dedent(source))
        ending = pytest.raises(raises) if raises else contextlib.nullcontext()
        with gradlint.trace(**options) as report, ending, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runpy.run_path(str(script), {"torch": torch, "nn": torch.nn}, "__main__")
        return report

    return trace


@pytest.fixture
def function():
    """Builds a Function from `forward(*inputs)` and `backward(*incoming, *inputs)`."""

    def build(forward, backward):
        class Built(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                ctx.save_for_backward(*inputs)
                return forward(*inputs)

            @staticmethod
            def backward(ctx, *incoming):
                return backward(*incoming, *ctx.saved_tensors)

        return Built.apply

    return build


@pytest.fixture
def trace_call():
    """Traces one call, and a backward from random gradients for its outputs."""

    def trace(call, *inputs, **options):
        leaves = [x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in inputs]
        with gradlint.trace(**options) as report:
            result = call(*leaves)
            outputs = result if isinstance(result, tuple) else (result,)
            outputs = [output for output in outputs if output.requires_grad]
            incoming = [torch.randn_like(each, device="cpu").to(each.device) for each in outputs]
            torch.autograd.backward(outputs, incoming)
        return report

    return trace


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except NotImplementedError as error:
        is_missing = "Could not run 'aten::" in str(error) or "SparseTensorImpl" in str(error)
        if item.config.getoption("simdevice") and is_missing:
            pytest.skip("the simulated device has no fused or sparse kernels")
        raise
