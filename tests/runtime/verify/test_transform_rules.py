import pytest

from gradlint.output.coverage import coverage_lines

SCRIPT = """
from torch.autograd import forward_ad

def first(t, dim, info):
    return t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)

class F(torch.autograd.Function):{comment}
    @staticmethod
    def forward(x, w):
        return {forward}

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        {setup}

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        {backward}

    @staticmethod
    def jvp(ctx, dx, dw):
        x, w = ctx.saved_tensors
        {jvp}

    @staticmethod
    def vmap(info, dims, x, w):
        {vmap}

x, w = torch.randn(2, 4, 5, dtype=torch.{dtype})
{use}
"""
BATCHED = "first(x, dims[0], info), first(w, dims[1], info)"
HEALTHY = {
    "comment": "",
    "forward": "x.sin() * w",
    "setup": "pass",
    "backward": "return g * x.cos() * w, g * x.sin()",
    "jvp": "return dx * x.cos() * w + dw * x.sin()",
    "vmap": f"return F.apply({BATCHED}), 0",
    "dtype": "float32",
    "use": "F.apply(x.requires_grad_(), w.requires_grad_()).abs().sum().backward()",
}
JVP_LINE, VMAP_LINE = 24, 29
STEP = {"forward": "x.round() * w", "backward": "return g * w, g * x.round()"}
RELU = {"forward": "(x - x.relu() + x.relu()).relu() * w", "use": "x = x.relu(); " + HEALTHY["use"]}
NO_BACKWARD = {"backward": "raise NotImplementedError"}
FORWARD_USES = [
    "torch.func.jvp(F.apply, (x, w), (x, w))",
    "torch.func.jacfwd(F.apply)(x, w)",
    "torch.func.hessian(lambda x: F.apply(x, w).sum())(x)",
    "with forward_ad.dual_level(): F.apply(forward_ad.make_dual(x, w), w)",
]


@pytest.fixture
def trace_with(trace_source):
    return lambda **changes: trace_source(SCRIPT.format(**HEALTHY | changes))


def answers(report, check):
    (evidence,) = report.summary["evidence"].values()
    return {each["answer"] for each in evidence["checks"] if each["check"] == check}


def found(report):
    assert not report.summary["tracer_errors"]
    return [(f.code, f.severity.value, f.line) for f in report.failing()]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "bfloat16"},
        {"dtype": "complex64", "backward": "return g * (x.cos() * w).conj(), g * x.sin().conj()"},
        {"forward": "(x.sin() * w).to(torch.float32).view(torch.float32)"},
        STEP | {"jvp": "return dx * w + dw * x.round()"},
        STEP | {"jvp": "return dw * x.round()"},
        {"jvp": "return torch.func.jvp(F.forward, (x, w), (dx, dw))[1]"},
        RELU
        | {
            "backward": "return g * (x > 0) * w, g * x.relu()",
            "jvp": "return dx * (x >= 0) * w + dw * x.relu()",
        },
    ],
    ids=[
        "plain",
        "half",
        "complex",
        "narrow",
        "like the surrogate",
        "exact",
        "nested",
        "another subgradient",
    ],
)
def test_right_rules_hold(changes, trace_with):
    report = trace_with(**changes)
    assert found(report) == []
    assert answers(report, "jvp rule") == answers(report, "vmap rule") == {"held"}
    assert "jvp rule held; vmap rule held" in "".join(coverage_lines(report.summary))


def test_a_step_with_only_a_jvp_is_a_surrogate(trace_with):
    rule = {"jvp": "return dx * w + dw * x.round()", "use": FORWARD_USES[0]}
    report = trace_with(**STEP | NO_BACKWARD | rule)
    assert found(report) == []
    assert "excused" in answers(report, "jvp rule")


def test_a_vmap_rule_is_not_held_against_other_random_numbers(trace_with):
    report = trace_with(forward="x.sin() * w + torch.rand_like(x)")
    assert (found(report), answers(report, "vmap rule")) == ([], {"not asked"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"jvp": "return dx * x.cos() * w"}, "drops the tangent of `w`"),
        ({"jvp": "return x.cos() * w + x.sin()"}, "ignores the value of the tangent of `x`"),
        ({"jvp": "return 1.01 * dx * x.cos() * w + dw * x.sin()"}, "1.01 times"),
        ({"jvp": "return dx * x.cos() * w + dw * x.sin() + dx * dw"}, "`x` and `w` have tangents"),
        ({"jvp": "return dx * x.cos() + dw * x.sin()", "dtype": "bfloat16"}, "wrong derivative"),
        ({"setup": "ctx.set_materialize_grads(False)"}, "raises when only `x` has a tangent"),
        (STEP | {"jvp": "return -dx * w + dw * x.round()"}, "neither forward nor the surrogate"),
    ],
)
def test_an_unused_wrong_jvp_is_a_warning(changes, words, trace_with):
    report = trace_with(**changes)
    assert found(report) == [("GL522", "warning", JVP_LINE)]
    assert words in report.failing()[0].message


@pytest.mark.parametrize("use", FORWARD_USES)
def test_a_jvp_is_checked_where_no_backward_runs(use, trace_with):
    changes = {"use": use} | ({} if "hessian" in use else NO_BACKWARD)
    healthy = trace_with(**changes)
    assert (found(healthy), answers(healthy, "jvp rule")) == ([], {"held"})
    faulty = trace_with(**changes, jvp="return dx * x.sin() * w + dw * x.sin()")
    assert found(faulty) == [("GL522", "error", JVP_LINE)]
    assert answers(faulty, "vmap rule") == {"held"}


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (f"return F.apply({BATCHED}).detach(), 0", "loses the graph"),
        (f"return F.apply({BATCHED}).flip(0), 0", "other values"),
        (f"return F.apply({BATCHED}), dims[0] or 0", "batched along axis 2"),
        (f"x, w = {BATCHED}; return F.apply(x, w * 2 - w.detach()), 0", "`w` another gradient"),
        ("return F.apply(x.movedim(dims[0], 0), w.movedim(dims[1], 0)), 0", "only `x` batched"),
    ],
)
def test_an_unused_wrong_vmap_rule_is_a_warning(rule, words, trace_with):
    report = trace_with(vmap=rule)
    assert found(report) == [("GL523", "warning", VMAP_LINE)]
    assert words in report.failing()[0].message


def test_a_vmap_rule_is_checked_where_no_backward_runs(trace_with):
    changes = {"use": "torch.vmap(F.apply, (1, None))(x, w[:, 0])", **NO_BACKWARD}
    assert found(trace_with(**changes)) == []
    faulty = trace_with(**changes, vmap=f"return F.apply({BATCHED}).flip(0), 0")
    assert found(faulty) == [("GL523", "error", VMAP_LINE)]


def test_a_refusal_is_no_finding_and_is_said(trace_with):
    report = trace_with(
        jvp="raise NotImplementedError",
        vmap="assert dims == (0, 0); return F.apply(x, w), 0",
    )
    assert (report.findings, answers(report, "vmap rule")) == ([], {"held"})
    assert "jvp rule not checked: it refuses" in "".join(coverage_lines(report.summary))


def test_an_empty_jvp_is_no_rule(trace_source):
    report = trace_source("""
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, grad: 2 * grad)
            @staticmethod
            def jvp(ctx, tangent):
                "Not needed."
        Twice.apply(torch.randn(3, requires_grad=True)).sum().backward()
    """)
    assert (report.findings, answers(report, "jvp rule")) == ([], set())


def test_checking_under_a_transform_leaves_the_program_as_it_was(trace_source):
    report = trace_source("""
        class Noisy(torch.autograd.Function):
            generate_vmap_rule, calls, total = False, [], torch.zeros(())
            @staticmethod
            def forward(ctx, x):
                Noisy.calls.append(torch.rand(()))
                Noisy.total.add_(1)
                return 2 * x
            @staticmethod
            def jvp(ctx, tangent):
                return 2 * tangent

        torch.manual_seed(1)
        with torch.autograd.forward_ad.dual_level():
            Noisy.apply(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))
        torch.manual_seed(1)
        assert Noisy.calls == [torch.rand(())] and Noisy.total == 1
    """)
    assert (found(report), answers(report, "jvp rule")) == ([], {"held"})


@pytest.mark.parametrize(("kept", "expected"), [("x", []), ("x.detach()", ["GL523"])])
@pytest.mark.parametrize("use", ["op(x)", "torch.vmap(op)(x) + x"])
def test_register_vmap(kept, expected, use, trace_source):
    report = trace_source(f"""
        @torch.library.custom_op("rules::double_{len(kept)}_{len(use)}", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        op.register_autograd(lambda ctx, g: 2 * g)

        @op.register_vmap
        def batched(info, dims, x):
            return op({kept}), dims[0]

        x = torch.randn(3, 4, requires_grad=True)
        ({use}).sum().backward()
    """)
    assert [code for code, *_ in found(report)] == expected
    assert answers(report, "vmap rule") == {"failed" if expected else "held"}


@pytest.mark.parametrize(
    ("kept", "expected"),
    [("torch.empty_like(x).copy_(x)", []), ("(x if x.any() else -x)", ["GL523"])],
)
def test_generated_rule(kept, expected, trace_source):
    report = trace_source(f"""
        class Square(torch.autograd.Function):
            generate_vmap_rule = True
            @staticmethod
            def forward(x):
                return {kept} * x
            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(*inputs)
            @staticmethod
            def backward(ctx, g):
                return 2 * ctx.saved_tensors[0] * g

        Square.apply(torch.randn(3, 4, requires_grad=True)).sum().backward()
    """)
    assert [finding.code for finding in report.findings] == expected
    assert not report.failing()
