"""Each operation that `check` evaluates gives torch's numbers, from the code that a user writes."""

# One case to a line.
# ruff: noqa: E501

import math

import pytest

from gradlint.config.intent import Intent
from gradlint.static.derive.evaluate import OPERATIONS, Point
from gradlint.static.derive.tensor import Tensor, as_tensor
from gradlint.static.interpreter.explore import build_model
from gradlint.static.source.discover import find_functions
from gradlint.static.source.project import Project
from gradlint.static.terms import subterms

torch = pytest.importorskip("torch")
pytest.importorskip("numpy")

HEADER = """
import math
import numpy as np
import torch
import torch.nn.functional as F
from torch import linalg, special
from torch.nn import grad
"""


def inputs():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, dtype=torch.double, generator=generator)

    square = normal(2, 3, 3)
    return {
        "x": normal(2, 3, 4),
        "y": normal(2, 3, 4),
        "p": normal(2, 3, 4).sigmoid(),
        "m": normal(3, 4),
        "v": normal(4),
        "a": square,
        "s": square @ square.mT + torch.eye(3),
        "image": normal(2, 2, 4, 5),
        "w": normal(2, 2, 2, 3),
        "i": torch.tensor([2, 0, 2]),
        "j": torch.tensor([[1, 0], [3, 2], [0, 3]]),
    }


def each(template, names):
    return [template.format(name) for name in names.split()]


EXPRESSIONS = [
    *each(
        "torch.{}(x)", "exp expm1 exp2 sin cos tan atan sinh cosh tanh asinh erf erfc floor ceil"
    ),
    *each("torch.{}(x)", "trunc round neg abs sign square reciprocal sigmoid relu sinc frac conj"),
    *each(
        "torch.{}(x)", "digamma lgamma nan_to_num isnan isinf isfinite ravel zeros_like ones_like"
    ),
    *each("torch.{}(p)", "log log1p log2 log10 sqrt rsqrt asin acos atanh logit"),
    *each(
        "F.{}(x * 3)", "logsigmoid softplus silu mish gelu relu6 leaky_relu elu celu selu hardtanh"
    ),
    *each(
        "F.{}(x * 3)", "hardsigmoid hardswish softsign tanhshrink softshrink hardshrink normalize"
    ),
    *each("torch.{}(x, p)", "add sub mul div atan2 hypot maximum minimum max min logaddexp xlogy"),
    *each("torch.{}(x, y)", "fmod remainder floor_divide copysign heaviside eq ne lt le gt ge"),
    *each("x.{}()", "sum mean prod max min var std norm argmax argmin tril triu flatten"),
    *each("x.{}(1)", "sum prod amax amin var std logsumexp softmax log_softmax argsort unsqueeze"),
    *each("x.{}(1)", "cumsum cumprod logcumsumexp flip roll tril triu repeat_interleave diagonal"),
    *each("F.{}(p, y.sigmoid())", "mse_loss l1_loss binary_cross_entropy"),
    *each(
        "F.{}(x, p, reduction='sum')", "huber_loss smooth_l1_loss binary_cross_entropy_with_logits"
    ),
    *each("F.{}(m, i)", "cross_entropy nll_loss"),
    *each("F.pad(image, (1, 2, 0, 1), mode='{}')", "constant reflect replicate circular"),
    *each("linalg.{}(a)", "inv det svdvals matrix_exp norm vector_norm"),
    *each("linalg.{}(s)", "cholesky eigvalsh"),
    *each("F.{}2d(image, 2, 1, 1)", "avg_pool max_pool"),
    *each("F.{}1d(x, 2)", "avg_pool max_pool"),
    *each("F.{}3d(image[None], 2)", "avg_pool max_pool"),
    *each("F.{}1d(image[:, :, 0], w[0], v[:2], 2, 1)", "conv conv_transpose"),
    *each("F.{}2d(image, w, v[:2], (2, 1), 1, dilation=2)", "conv conv_transpose"),
    *each("F.{}3d(image[:, :, None], w[:, :, None])", "conv conv_transpose"),
    *"""
    torch.acosh(p + 1) + special.ndtr(x) + p ** x + F.gelu(x, approximate="tanh")
    x.clamp(-0.5, 0.3) + x.clamp_min(0) + x.clamp_max(0) + F.threshold(x, 0.1, 2.0)
    torch.where((x > 0) & ~(y > 0) | (x > 1) ^ y.bool(), x, y).masked_fill(p > 0.5, 2.0)
    torch.lerp(x, y, 0.3) + torch.addcmul(x, y, p, value=2) + torch.addcdiv(x, y, p)
    (x > 1).any(1) * 2 + (x > -1).all(1)
    x.mean((0, 2), keepdim=True) + x.sum(dim=[]) + torch.var_mean(x, 1, keepdim=True)[0]
    x.norm(3, 1) + x.norm(p=float("inf"), dim=1) + linalg.norm(x, 1, 1) + linalg.vector_norm(x, dim=1)
    F.layer_norm(x, (4,), v, v, 0.1) + F.rms_norm(x, (3, 4), m, 0.1) + F.normalize(x, 1, -1)
    F.cross_entropy(x, p, reduction="none")
    x.view(6, -1).t().reshape(4, 2, 3).permute(1, 2, 0).transpose(0, 1).mT.movedim(0, 2)
    m.T.unflatten(0, (2, 2))[None].squeeze(0).expand(2, -1, -1, -1).sum_to_size(2, 1, 3)
    v.broadcast_to(x.shape) * x.dim() / x.numel() * len(x) * x.size(1) * int(x.shape[2] / 3)
    x * math.prod(x.shape[1:]) / np.prod(x.shape) + torch.eye(3, 4) + F.one_hot(i, 4)
    torch.arange(4) + torch.arange(1, 2, 0.25) + torch.linspace(0, 1, 4) + x.new_tensor([1, 2, 3, 4])
    torch.tensor([[1.0], [2.0]]) + torch.zeros(2, 3) + torch.ones((3,)) + torch.full((2, 1), 0.5)
    x.new_zeros(4) + x.new_ones(4) + x.new_full((4,), 2) + torch.full_like(v, 3) + x.new(4).fill_(1)
    torch.empty(4).copy_(v) + torch.empty_like(v).zero_() + v.clone().resize_(4).fill_(2)
    x[1, ..., None, 1::2] + x[:, -1, :2].sum()
    x[:, [0, 2]][..., [-1]]
    x[:, i, i + 1]
    image[i % 2, :, i]
    image[0, :, i, 1:]
    x[x > 0].sum() + x.masked_select(m > 0).sum() + x[:, m > 0]
    x.select(1, 2).narrow(-1, 1, 2) + x.index_select(1, i)[:, 2, -2:]
    x.index_add(1, i, y, alpha=2) + x.index_copy(1, i[:2], y[:, :2]) + x.index_fill(2, i, 3.0)
    m.index_put((i, i), v[:3], accumulate=True)
    m.gather(1, j) + m.take_along_dim(j, 1)
    m.scatter(1, j, m[:, :2]) + m.scatter(1, j, value=2.0) + m.scatter_add(1, j // 2, m[:, 2:])
    torch.diag_embed(x.diagonal(-1, 1, 2), 1) + m.diag().diag() + m.trace()
    m.clone().fill_diagonal_(2.0)
    torch.cat([x, y[:, :1]], 1) + torch.stack([v, v, v * 2, v], dim=-1)
    x.split(3, -1)[1] + x.split([1, 3], 2)[0] + x.chunk(2, -1)[1] + x.unbind(0)[1][:, :2]
    m.repeat(2, 1, 2) + m.tile(2) + m.repeat_interleave(2, dim=1)
    x.roll((1, -1), (1, 2)) + x.flip([0, 2]) + torch.flip(x, dims=(1,))
    x.unfold(2, 2, 1) + x.diff(dim=2)[..., None] + F.pad(x, (-1, 0), value=2.0)[..., None]
    x.sort(1, descending=True).values + x.sort()[1] + x.max(1, keepdim=True).indices
    x.topk(2).values + x.topk(2, largest=False).indices
    x @ m.t() + v @ m.t() + m.mv(v) + v.dot(v) + m.mm(m.t()) + x.bmm(y.mT) + (x @ v)[..., None]
    torch.baddbmm(a, x, y.mT, beta=2, alpha=3) + torch.addmm(a[0], m, m.t()) + torch.addmv(m[:, 0], m, v)
    F.linear(x, m, v[:3]) + torch.outer(v[1:], v[1:]) + torch.tensordot(x, m, dims=([2], [1]))
    torch.einsum("...ij,kj->...ik", x, m) + torch.einsum("ij,kj", [m, m]) + torch.einsum("bii", a)[0]
    torch.cross(x, y, dim=1) + linalg.cross(a, s).sum()
    linalg.solve(a, x) + linalg.solve(a, x[..., 0])[..., None] + torch.cholesky_solve(x, s)
    linalg.solve_triangular(s, a, upper=True) + linalg.solve_triangular(s, a, upper=False, left=False)
    torch.cholesky_inverse(s, upper=True) + a.matrix_power(3) + a.matrix_power(-1)
    s.logdet() + linalg.slogdet(a).logabsdet * linalg.slogdet(a)[0]
    linalg.eigh(s).eigenvectors.abs() * linalg.eigh(s).eigenvalues[..., None]
    linalg.svd(x, full_matrices=False).U.abs() @ linalg.svd(x, full_matrices=False).Vh.abs()
    torch.svd(x.mT).V.abs() * torch.svd(x.mT).S[:, None]
    F.conv2d(image, w[:, :1, :1], padding="same", groups=2)
    F.conv_transpose2d(image, w, stride=2, output_padding=1, groups=2)
    F.fold(F.unfold(image, 2, padding=1, stride=2), (4, 5), 2, padding=1, stride=2)
    grad.conv1d_input((2, 2, 7), w[0], image[:, :, 0])
    grad.conv1d_weight(image[:, :, 0], (2, 2, 3), w[0])
    grad.conv2d_input(image.shape, w, image[..., :3, :3])
    grad.conv2d_weight(image, w.shape, image[..., :3, :3], 2, 1)
    grad.conv3d_input((1, 2, 2, 4, 5), w[:, :, None], image[None, :, :, :3, :3])
    grad.conv3d_weight(image[None], (2, 2, 1, 2, 3), image[None, :, :, :3, :3])
    F.embedding(j // 2, m) + F.glu(x)[0, :, :, None] + linalg.pinv(x)[0, :, 0]
    F.interpolate(image, scale_factor=2.0) + torch.ops.aten.silu(v[0])
    torch.cdist(x, y) + F.cosine_similarity(x, y, -1)[..., None]
    torch.hstack([m, m]) + torch.hstack([v, v]) + torch.vstack([v, v, v]).repeat(1, 2) + torch.vstack([m, m]).view(3, 8)
    x.tensor_split(2, -1)[1] + torch.tensor_split(x, [1, 3], dim=2)[1] + m.fliplr()[:, :2] + m.flipud()[:, 2:]
    m.rot90() + torch.rot90(x, -1, (1, 2))
    x.median(2).values + x.median(dim=2, keepdim=True)[1][..., 0] + x.cummax(2).values[..., 2] + x.cummax(2)[1][..., 3]
    F.interpolate(image, size=(8, 15))
    a, b = torch.meshgrid(m[:, 0], v, indexing="ij"); a - b + torch.broadcast_tensors(v, x)[0]
    x[torch.where(x > 0)] + x[(x > 0).nonzero(as_tuple=True)] + (x > 0).nonzero()[:, 1]
    x.masked_scatter(m > 0, y) + torch.bincount(i, minlength=4) + p.erfinv() + x.deg2rad() + x.rad2deg()
    torch.std_mean(x, 2)[0] + linalg.matrix_norm(x)[:, None] + F.kl_div(x, p, reduction="batchmean")
    F.group_norm(x, 3, v[:3], v[1:]) + F.group_norm(x, 1) + F.prelu(x, v[:3]) + F.prelu(x, v[:1])
    F.cross_entropy(m, i, ignore_index=1)
    F.adaptive_avg_pool2d(image, (2, 1)) + F.adaptive_avg_pool1d(x, 1).sum() + F.adaptive_avg_pool3d(image[None], 1).sum()
    F.pixel_shuffle(image.view(1, 4, 4, 5), 2).flatten() + F.pixel_unshuffle(image.view(2, 1, 4, 10), 2).flatten()
    torch.kron(m, j.double()) + torch.inner(x, m).sum() + linalg.multi_dot([v, m.t(), m]).sum()
    F.scaled_dot_product_attention(x, y, p) + F.scaled_dot_product_attention(x, y, p, is_causal=True, scale=0.3)
    torch.view_as_real(torch.fft.fft(x) + torch.fft.ifft(x, 3, 1, "ortho") + torch.fft.fft2(x) * torch.fft.ifft2(y))
    torch.fft.irfft(torch.fft.rfft(x, n=7) * torch.fft.rfft(v, n=7).conj(), n=7)[..., :6] + torch.fft.irfft(torch.complex(x, y))
    torch.complex(x, y).mH.imag + torch.view_as_complex(x.view(2, 3, 2, 2)).real.sum()
    first, second = map(lambda t: t * 2, (x, y)); first - second
    torch.from_numpy(np.flip(np.outer(v.numpy(), v.numpy()), axis=1).copy() + np.transpose(m.numpy())[:, :1].copy())
    F.cross_entropy(m, i, label_smoothing=0.2) + F.cross_entropy(x, p, label_smoothing=0.2)
    F.batch_norm(x, None, None, v[:3], training=True) + F.batch_norm(x, v[:3], p[0, :, 0], bias=v[1:])
    torch.diff(x, 2, 1, prepend=y[:, :1], append=p[:, :1]) * round(x.size(1) * 0.6)
    aten = torch.ops.aten; aten.gelu_backward(y, x) + aten.silu_backward(y, x) + aten.sigmoid_backward(y, p) + aten.tanh_backward(y, p)
    options = dict(dim=1, keepdim=True); x.sum(**options) + torch.DoubleTensor([1, 2, 3, 4]) + v.new(v)
    shape = [1] * x.dim(); shape[1] = -1; m[:, 0].view(shape)
    torch.triu_indices(3, 3, 1) + torch.tril_indices(2, 3)
    kept = {"a": x * 2, "b": 3}; kept["a"].add_(1); kept["a"] * kept["b"]
    torch.from_numpy(np.dot(m.numpy(), v.numpy()).astype(np.float64) + np.max(m.numpy(), axis=1))
    torch.as_tensor(np.concatenate([np.linalg.inv(a.numpy()), np.zeros((2, 3, 1))], axis=2))
    torch.tensor([[sum(row[:n]) for n in range(1, 3)] for row in m.tolist()], dtype=m.dtype)
    z = x.clone(); z[0, 1:] = v; z[z < 0] *= 2; z[:, i[:2]] += 1; z
    z = x.clone(); row = z[1]; z[:, 0].mul_(3); z.narrow(2, 1, 2).add_(1); z + row
    z = x.clone(); left, right = z.chunk(2, 2); left.copy_(right); z.view(-1)[::5] = 0; z + left.sum()
    """.strip().splitlines(),
]

# einops is no dependency, so each pattern stands beside its meaning in torch.
EINOPS = {
    "rearrange(x, 'b n (h d) -> (b h) d n', h=2)": "x.view(2, 3, 2, 2).permute(0, 2, 3, 1).flatten(0, 1)",
    "rearrange(x, '... d -> d 1 (...)')": "x.flatten(0, 1).t()[:, None]",
    "repeat(m, 'n d -> n 2 (d r)', r=3)": "m.repeat_interleave(3, 1)[:, None].expand(3, 2, 12)",
    "reduce(x, 'b n (d 2) -> d b', 'mean')": "x.view(2, 3, 2, 2).mean((1, 3)).t()",
    "einsum(x, m, '... row d, col d -> ... row col')": "x @ m.t()",
}
CASES = {code.strip(): code.strip() for code in EXPRESSIONS}
CASES |= {f"einops.{code}": meaning for code, meaning in EINOPS.items()}


def as_function(code, parameters):
    statements, _, result = code.rpartition("; ")
    return f"def forward(ctx, {', '.join(parameters)}): {statements or 'pass'}; return {result}\n"


def term_of(code, given, folder):
    """What the code computes, and the point at which its inputs have the given values."""
    source = (
        f"{HEADER}import einops\nclass Op(torch.autograd.Function):\n    {as_function(code, given)}"
    )
    (definition,) = find_functions(Project().module_from(str(folder / "op.py"), source))
    model = build_model(definition, Intent())
    (path,) = model.paths
    values = (Tensor(tuple(each.shape), each.flatten().tolist()) for each in given.values())
    leaves = dict(zip((each.born for each in path.inputs), values, strict=True))
    return model.rerun(path, leaves).outputs.term, Point(leaves)


@pytest.mark.parametrize("code", CASES)
def test_the_result_is_torchs(code, tmp_path):
    given, namespace = inputs(), {}
    term, point = term_of(code, given, tmp_path)
    exec(HEADER + as_function(CASES[code], given), namespace)
    expected, got = namespace["forward"](None, **given), as_tensor(point(term))
    assert got.shape == expected.shape
    assert got.data == pytest.approx(expected.double().flatten().tolist(), rel=1e-6, abs=1e-7)
    assert all(map(math.isfinite, got.data))


def test_every_operation_is_compared_with_torch(tmp_path):
    given = inputs()
    compared = {term.op for code in CASES for term in subterms([term_of(code, given, tmp_path)[0]])}
    # Noise has no value to compare.
    assert set(OPERATIONS) - compared == {"rand_like", "bernoulli"}
