"""The kernel rules, on variants of one Function: planted faults and their near misses."""

import pytest

from gradlint.static import check_file

KERNELS = """
import functools
import triton
import triton.language as tl

@triton.jit
def flat(source, target, count, BLOCK: tl.constexpr, CAUSAL: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count), at < count)

@triton.jit
def rows(source, target, stride, BLOCK: tl.constexpr):
    source += tl.program_id(0) * stride
    columns = tl.arange(0, BLOCK)
    tl.store(target + columns, tl.load(source + columns))

@triton.jit
def strided(source, target, stride, step, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    columns = columns * step
    tl.store(target, tl.load(source + tl.program_id(0) * stride + columns))

@triton.jit
def scalar(source, target):
    tl.store(target, tl.load(source))

@triton.jit
def blocks(source, target, count, step, BLOCK: tl.constexpr):
    block = tl.make_block_ptr(source, (count,), (1,), (0,), block_shape=(BLOCK,), order=(0,))
    tl.store(target, tl.load(block))

@triton.jit
def strided_blocks(source, target, count, step, BLOCK: tl.constexpr):
    block = tl.make_block_ptr(base=source, shape=(count,), strides=(step,), block_shape=(BLOCK,))
    tl.store(target, tl.load(block))

@triton.jit
def tiles(source, target, stride, BLOCK: tl.constexpr):
    down, across = tl.arange(0, BLOCK) * stride, tl.arange(0, BLOCK).to(tl.int64)
    tl.store(target, tl.load(source + down[:, None] + across[None, :]))

@triton.jit
def stepped(source, target, step, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    at *= step
    tl.store(target, tl.load(source + at))

def launch(x, causal=True):
    out = x.new_empty(x.shape)
    flat[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), 256, causal)
    return out

def dense(x):
    return x if x.stride(-1) == 1 else x.contiguous()

def guard(function):
    return lambda ctx, *args: function(ctx, *(each.contiguous() for each in args))

def logged(function):
    return functools.wraps(function)(lambda *args: function(*args))
"""

FUNCTION = """
import torch
import triton
from fused import _C, unseen
from kernels import blocks, dense, flat, guard, launch, logged, rows, scalar
from kernels import stepped, strided, strided_blocks, tiles

WIDTH = 256

class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, causal):
        {forward}
        return out

    @staticmethod
    {decorator}
    def backward(ctx, grad):
        out, n = grad.new_empty(grad.shape), grad.numel()
        {backward}
        return out, None

{caller}
"""

DEFAULTS = {
    "forward": "out = launch(x.contiguous())",
    "backward": "out = launch(grad.contiguous())",
    "decorator": "",
    "caller": "",
}


@pytest.fixture
def found(tmp_path):
    def check(**parts):
        (tmp_path / "kernels.py").write_text(KERNELS)
        parts = {name: text.replace("\n", "\n        ") for name, text in parts.items()}
        (tmp_path / "op.py").write_text(FUNCTION.format(**DEFAULTS | parts))
        findings = check_file(str(tmp_path / "op.py"))
        codes = ("GL001", "GL309", "GL310", "GL311")
        return " ".join(f"{each.severity}[{each.code}]" for each in findings if each.code in codes)

    return check


@pytest.mark.parametrize(
    ("backward", "is_fault"),
    [
        ("out = launch(grad)", True),
        ("out = launch(grad.reshape(-1).float())", True),
        ("grad.contiguous(); out = launch(grad)", True),
        ("rows[(n,)](grad, out, grad.stride(0), 256)", True),
        ("strided[(n,)](grad, out, *out.stride(), 256)", True),
        ("unseen[(n,)](grad, out)", True),
        ("_C.run(grad.data_ptr(), out.data_ptr(), n)", True),
        ("blocks[(n,)](grad, out, n, grad.stride(0), 256)", True),
        ("tiles[(n,)](grad, out, grad.stride(0), 256)", True),
        ("torch.library.wrap_triton(flat)[(n,)](grad, out, n, 256)", True),
        ("strided_blocks[(n,)](grad, out, n, grad.stride(0), 256)", False),
        ("stepped[(n,)](grad, out, grad.stride(0), 256)", False),
        ("assert _C.is_contiguous(grad); out = launch(grad)", False),
        ("unseen[grad.dtype](grad, out)", False),
        ("out = launch(grad.contiguous().view(-1))", False),
        ("assert grad.is_contiguous(); out = launch(grad)", False),
        ("grad = dense(grad); rows[(n,)](grad, out, grad.stride(0), 256)", False),
        ("(grad,) = (g.contiguous() for g in [grad]); out = launch(grad)", False),
        ("strided[(n,)](grad, out, grad.stride(0), grad.stride(1), 256)", False),
        ("scalar[(1,)](grad, out)", False),
        ("_C.run(grad.data_ptr(), out.data_ptr(), grad.stride())", False),
        ("_C.run(grad, out)", False),
        ("print(grad.data_ptr())", False),
    ],
)
def test_layout_of_the_incoming_gradient(found, backward, is_fault):
    assert found(backward=backward) == "warning[GL309]" * is_fault


@pytest.mark.parametrize(
    "backward",
    [
        "g: torch.Tensor = GIVEN; out = launch(g)",
        "out = launch(g := GIVEN)",
        "g, *rest = GIVEN, n; out = launch(g)",
        "out = launch(torch.flatten(GIVEN))",
        "out = launch(GIVEN.data)",
        "g = GIVEN; out = launch(g.float() if n > 1 else g)",
        "g = GIVEN\nif n > 1:\n    g = grad.contiguous()\n    raise ValueError\nout = launch(g)",
        "g = GIVEN\nif not True:\n    g = grad.contiguous()\nout = launch(g)",
        "while n > 0:\n    out, n = launch(GIVEN), n - 1",
        "try:\n    out = launch(GIVEN)\nexcept RuntimeError:\n    pass",
        "match n:\n    case 1:\n        out = launch(GIVEN)",
        "def run(g):\n    return launch(g)\nout = run(GIVEN)",
        "run = _C.run; run(GIVEN.data_ptr(), n)",
        "ctx.library.run(GIVEN.data_ptr(), n)",
        "flat[(n,)](GIVEN, out, n, **{'BLOCK': 256})",
    ],
)
def test_the_gradient_is_followed_to_the_kernel(found, backward):
    assert found(backward=backward.replace("GIVEN", "grad")) == "warning[GL309]"
    assert found(backward=backward.replace("GIVEN", "grad.contiguous()")) == ""


@pytest.mark.parametrize(("saved", "is_fault"), [("x", True), ("x.contiguous()", False)])
def test_what_setup_context_saves_is_followed(tmp_path, saved, is_fault):
    parts = {"backward": "out = launch(ctx.saved_tensors[0])"}
    source = FUNCTION.format(**DEFAULTS | parts).replace("ctx, x, causal", "x, causal")
    source += "    @staticmethod\n    def setup_context(ctx, inputs, output):\n"
    source += f"        x, _ = inputs\n        ctx.save_for_backward({saved})\n"
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "ops.py").write_text(source)
    assert ("GL309" in [f.code for f in check_file(str(tmp_path / "ops.py"))]) == is_fault


@pytest.mark.parametrize(
    ("name", "is_fault"), [("logged", True), ("guard", False), ("unseen", False)]
)
def test_a_decorator_is_read_or_trusted(found, name, is_fault):
    assert found(decorator=f"@{name}", backward="out = launch(grad)") == "warning[GL309]" * is_fault


@pytest.mark.parametrize(
    ("caller", "expected"),
    [
        ("", "warning[GL309]"),
        ("def op(x): return Op.apply(x.t(), True)", "warning[GL309]"),
        ("def op(x): return Op.apply(x=x.t(), causal=True)", "warning[GL309]"),
        ("def op(x): return Op.apply(*x.t())", "note[GL309]"),
        ("def op(x): return Op.apply(x, True)", "note[GL309]"),
        ("def op(x): return Op.apply(x.t().contiguous(), True)", ""),
    ],
)
def test_layout_of_an_input_depends_on_its_callers(found, caller, expected):
    assert found(forward="out = launch(x)", caller=caller) == expected


def test_an_input_is_saved_before_it_is_made_contiguous(found):
    forward = "ctx.save_for_backward(x); out = launch(x.contiguous())"
    assert found(forward=forward, backward="out = launch(ctx.saved_tensors[0])") == "warning[GL309]"


@pytest.mark.parametrize(
    ("before", "grid", "is_fault"),
    [
        ("pass", "(n // 256,)", True),
        ("assert n > 0", "(max(1, int(n / 256)),)", True),
        ("pass", "lambda meta: (n // meta['BLOCK'],)", True),
        ("pass", "(n // WIDTH,)", True),
        ("pass", "(len(grad) * grad.size(1) // 256,)", True),
        ("pass", "(len(grad) * 256 // 256,)", False),
        ("_, rest = divmod(n, 256)", "(n // 256,)", False),
        ("assert len(out) % 512 == 0", "lambda meta: (len(grad) // meta['BLOCK'],)", False),
        ("pass", "((n + 255) // 256,)", False),
        ("pass", "(-(-n // 256),)", False),
        ("pass", "(n // 256 + 1,)", False),
        ("pass", "(n // grad.shape[-1],)", False),
        ("assert grad.shape[-1] % 512 == 0", "(n // 256,)", False),
        ("assert n in (256, 512)", "(n // 256,)", False),
        ("out[n // 256 * 256 :] = 0", "(n // 256,)", False),
        ("n = torch.nn.functional.pad(grad, (0, 3)).numel()", "(n // 256,)", False),
    ],
)
def test_grid(found, before, grid, is_fault):
    backward = f"{before}; flat[{grid}](grad.contiguous(), out, n, 256)"
    assert ("GL310" in found(backward=backward)) == is_fault


@pytest.mark.parametrize(("limit", "severity"), [("n", "warning"), ("len(grad)", "note")])
def test_a_grid_fails_only_if_the_kernel_masks_against_its_size(found, limit, severity):
    backward = f"flat[(n // 256,)](grad.contiguous(), out, {limit}, 256)"
    assert found(backward=backward) == f"{severity}[GL310]"


@pytest.mark.parametrize(
    ("kernel", "divisor", "is_fault"),
    [("blocks", 256, True), ("blocks", 8, False), ("unseen", 256, True), ("unseen", 8, False)],
)
def test_only_a_block_is_a_divisor_that_may_leave_a_rest(found, kernel, divisor, is_fault):
    backward = f"{kernel}[(n // {divisor},)](grad.contiguous(), out, n, 1, 256)"
    assert found(backward=backward) == "note[GL310]" * is_fault


def test_a_size_that_forward_has_padded_divides(found):
    forward = "out = launch(torch.nn.functional.pad(x, (0, -len(x) & 127)))"
    assert found(forward=forward, backward="unseen[(n // 8,)](grad.contiguous(), 8)") == ""


KEEP = "ctx.causal = causal; "
TRITON, EXTENSION = "out = launch(x.contiguous(), causal)", "out, state = _C.run(x, causal)"


@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        (TRITON, "out = launch(grad.contiguous())", "note"),
        (TRITON, "flat[(n,)](grad.contiguous(), out, n, 1)", "note"),
        (KEEP + TRITON, "causal = ctx.causal; out = launch(grad.contiguous(), False)", "warning"),
        (KEEP + TRITON, "out = launch(grad.contiguous(), ctx.causal)", ""),
        ("assert causal; " + TRITON, "out = launch(grad.contiguous(), True)", ""),
        (EXTENSION, "out = _C.back(grad, out, True)", "note"),
        (KEEP + EXTENSION, "out = _C.back(grad, out, True)", "warning"),
        (EXTENSION, "_C.start_timer(True); out = _C.back(grad, out)", ""),
        (KEEP + EXTENSION, "out = _C.back(grad)", "note"),
        (KEEP + "out = _C.run(x, bool(causal))", "out = _C.back(grad)", "note"),
        (KEEP + EXTENSION + "; ctx.save_for_backward(state)", "_C.back(grad, out)", ""),
        (EXTENSION + "; ctx.save_for_backward(state)", "_C.back(grad, out)", ""),
        (KEEP + EXTENSION, "out = _C.back(grad, True) if ctx.causal else grad", ""),
        (KEEP + EXTENSION, "out = _C.back(grad, ctx)", ""),
    ],
)
def test_option(found, forward, backward, expected):
    assert found(forward=forward, backward=backward) == (expected and f"{expected}[GL311]")


@pytest.mark.parametrize(("method", "codes"), [("backward", ["GL309"]), ("other", [])])
def test_a_function_for_inference_only_is_left_alone(tmp_path, method, codes):
    source = FUNCTION.format(**DEFAULTS | {"forward": "out = launch(x)"})
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "ops.py").write_text(source.replace("def backward", f"def {method}"))
    assert [f.code for f in check_file(str(tmp_path / "ops.py")) if f.code < "GL4"] == codes


def test_a_base_with_only_a_backward_is_left_alone(tmp_path):
    source = FUNCTION.format(**DEFAULTS).replace("def forward", "def other")
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "ops.py").write_text(source)
    assert check_file(str(tmp_path / "ops.py")) == []


def test_an_input_that_gets_no_gradient_is_taken_to_be_contiguous(tmp_path):
    source = FUNCTION.format(**DEFAULTS | {"forward": "out = launch(causal)"})
    (tmp_path / "kernels.py").write_text(KERNELS)
    for returned, codes in [("out, None", []), ("None, out", ["GL309"])]:
        (tmp_path / "ops.py").write_text(source.replace("return out, None", f"return {returned}"))
        assert [f.code for f in check_file(str(tmp_path / "ops.py")) if f.code == "GL309"] == codes
