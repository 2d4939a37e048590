"""Without a GPU, a kernel's own faults are findings, and the interpreter's are not."""

import importlib.util

import pytest

EXAMPLE = {
    "examples.py": "import torch\nmake = lambda: (torch.randn(4, 3, requires_grad=True),)",
    "gradlint.toml": '[functions."*"]\nexample = "examples.py:make"',
}
KERNELS = """
import torch, triton
import triton.language as tl

@triton.jit
def plain(X, Y, n, k, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(Y + i, tl.load(X + i, mask=i < n) * k, mask=i < n)

@triton.jit
def assembly(X, Y, n, k, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    x = tl.load(X + i, mask=i < n)
    y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(Y + i, y * k, mask=i < n)

tuned = triton.autotune([triton.Config({"B": 128}), triton.Config({"B": 256})], key=["n"])(plain)

def scale(kernel, x, k):
    x = x.contiguous()
    y, block = torch.empty_like(x), {} if kernel is tuned else {"B": 128}
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["B"]),)](x, y, x.numel(), k, **block)
    return y

def make(first, second, k):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scale(first, x, 3.0)

        @staticmethod
        def backward(ctx, grad):
            return scale(second, grad, k)
    return Scale

Right, Tuned, Wrong = make(plain, plain, 3.0), make(tuned, tuned, 3.0), make(plain, plain, 2.0)
InForward, InBackward = make(assembly, plain, 3.0), make(plain, assembly, 3.0)
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_kernels_run_in_the_interpreter(project):
    project.write({"k.py": KERNELS, **EXAMPLE})
    run = project.test("k.py", "--device", "cpu", "--timeout", "30")
    assert run.verdicts == {
        "k.Right": "verified",
        "k.Tuned": "verified",
        "k.Wrong": "failed",
        "k.InForward": "skipped",
        "k.InBackward": "skipped",
    }
    assert [finding["code"] for finding in run.findings] == ["GL501"]
    assert "interpreter could not run a kernel" in run.reason("k.InBackward")
    assert "in Triton's interpreter" in run.summary["tested"]["k.Right"]["origin"]
    assert "TRITON_INTERPRET=1" in run.stderr


def test_a_backward_that_asks_for_a_gpu_is_skipped(project):
    wants_gpu = project.function("WantsGpu", "len(torch.cuda.get_device_name())")
    project.write({"ops.py": wants_gpu + project.function("Raises", "undefined"), **EXAMPLE})
    run = project.test("ops.py", "--timeout", "30", env={"CUDA_VISIBLE_DEVICES": ""})
    assert run.verdicts == {"ops.Raises": "failed", "ops.WantsGpu": "skipped"}
    assert run.reason("ops.WantsGpu").startswith("it needs a GPU")
    assert {finding["subject"] for finding in run.findings} == {"Raises"}
