"""What the interpreter knows about torch's operations, by name."""

from __future__ import annotations

import re

from gradlint.static.derive.evaluate import OPERATIONS


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SYNONYMS = {
    "absolute": "abs",
    "arccos": "acos",
    "arcsin": "asin",
    "arctan": "atan",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "conj_physical": "conj",
    "divide": "div",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "arctan2": "atan2",
    "fix": "trunc",
    "ger": "outer",
    "H": "mH",
    "adjoint": "mH",
    "resolve_conj": "clone",
    "row_stack": "vstack",
    "argwhere": "nonzero",
    "psi": "digamma",
    "moveaxis": "movedim",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "gammaln": "lgamma",
    "linalg.inv": "inverse",
    **{
        f"linalg.{name}": name
        for name in _words("det slogdet cholesky cross matmul matrix_exp matrix_power")
    },
    "expit": "sigmoid",
    "fabs": "abs",
    "greater": "gt",
    "less": "lt",
    "multiply": "mul",
    "ndimension": "dim",
    "negative": "neg",
    "nelement": "numel",
    "power": "pow",
    "sgn": "sign",
    "subtract": "sub",
    "true_divide": "div",
}
NAMESPACES = {
    **dict.fromkeys(("torch", "torch.nn.functional", "torch.special", "torch.Tensor", "math"), ""),
    "torch.ops.aten": "",
    "torch.linalg": "linalg.",
    "torch.fft": "fft.",
    "torch.nn.grad": "grad.",
    "einops": "einops.",
}
"""Modules of functions without hidden effects, and the prefix of each one's operations."""
RENAMED = {
    "torch.nn.functional.unfold": "im2col",
    "torch.autograd.Variable": "detach",
    "torch.autograd.variable.Variable": "detach",
}

NUMPY_ARITIES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        _words(
            "exp expm1 log log1p log2 log10 sqrt square abs absolute sign sin cos tan sinh cosh"
            " tanh arcsin arccos arctan floor ceil array asarray zeros ones zeros_like ones_like"
            " eye diag tril triu linalg.inv linalg.det linalg.norm linalg.pinv linalg.cholesky"
            " linalg.slogdet arcsinh arctanh reciprocal negative trace hstack vstack fliplr flipud"
            " ascontiguousarray copy transpose ravel arange"
        ),
        (1,),
    ),
    **dict.fromkeys(
        _words(
            "maximum minimum power matmul dot multiply divide add subtract expand_dims linalg.solve"
            " outer inner kron cross reshape arctan2 hypot logaddexp full_like broadcast_to"
        ),
        (2,),
    ),
    **dict.fromkeys(_words("sum mean prod max min cumsum cumprod concatenate stack flip"), (1, 2)),
    **dict.fromkeys(_words("where clip swapaxes moveaxis"), (3,)),
    "einsum": (2, 3, 4),
}
"""NumPy's functions that agree with one of torch's, given this many positional arguments."""
SCIPY_FUNCTIONS = _words("erf erfc erfinv expit logit gammaln digamma psi ndtr xlogy")
"""The functions of `scipy.special` that agree with torch's."""
NUMPY_NAMES = {
    "ascontiguousarray": "as_tensor",
    "copy": "clone",
    "transpose": "T",
    "array": "tensor",
    "asarray": "as_tensor",
    "dot": "numpy.dot",
    "expand_dims": "unsqueeze",
    "max": "amax",
    "min": "amin",
}
ARRAY_METHODS = {"astype": "to", "copy": "clone", "dot": "numpy.dot", "max": "amax", "min": "amin"}
LEGACY_CONSTRUCTORS = _words("Tensor FloatTensor DoubleTensor")
MAKE_ARRAYS = _words("tensor as_tensor zeros ones eye")

PIECES = _words("chunk split tensor_split unbind meshgrid broadcast_tensors")
"""Ops that return several views, whose number depends on a size."""
TUPLE_LENGTHS = {
    **dict.fromkeys(_words("sort topk median cummax var_mean std_mean slogdet linalg.eigh"), 2),
    **dict.fromkeys(_words("svd linalg.svd"), 3),
}
FIELDS = {
    **dict.fromkeys(_words("values eigenvalues U"), 0),
    **dict.fromkeys(_words("indices eigenvectors logabsdet S"), 1),
    **dict.fromkeys(_words("V Vh"), 2),
}
"""The place of each named result of those operations."""
TAKE_SEQUENCES = _words(
    "stack cat hstack vstack tensor as_tensor einops.rearrange linalg.multi_dot"
)

VIEWS = _words(
    "view view_as t T mT transpose permute squeeze unsqueeze expand expand_as broadcast_to narrow"
    " select diagonal as_strided unfold movedim detach data numpy from_numpy real imag"
    " chunk split tensor_split unbind unflatten view_as_real view_as_complex"
)
REORDERS = _words("t T mT transpose permute movedim expand expand_as broadcast_to")
"""Views that are hardly ever contiguous, so that `contiguous` and `reshape` copy them."""
VIEWS_OR_COPIES = _words("reshape reshape_as flatten ravel")
CASTS = _words("to type type_as float double half bfloat16 contiguous cpu cuda as_tensor")
INTEGER_CASTS = _words("int long short char byte")
QUANTISED_DTYPE = re.compile(
    r"torch\.(?:u?int\d*|long|short|float8\w*|\w*(?:Long|Int|Byte)Tensor)|numpy\.u?int\d*|builtins\.int"
)
SAME_VALUES = _words("clone detach data item")
"""The result holds the same numbers in the same shape."""
SHAPED_LIKE_OTHER = _words("view_as reshape_as expand_as resize_as")

RESHAPES_IN_PLACE = _words("unsqueeze_ squeeze_ t_ transpose_ set_")
"""Ops that change which elements a tensor stands for, and write none of them."""
METADATA_ATTRIBUTES = _words("dtype device layout is_cuda is_cpu is_sparse is_leaf")
METADATA_METHODS = _words("stride is_contiguous element_size is_floating_point is_complex data_ptr")
PLACEMENT_KEYWORDS = _words("device memory_format layout non_blocking requires_grad")

ONE_TENSOR = (
    (VIEWS - _words("chunk split tensor_split unbind numpy"))
    | VIEWS_OR_COPIES
    | (CASTS - {"type"})
    | INTEGER_CASTS
    | _words(
        "clone bool add sub mul div neg pow abs sign exp log sqrt rsqrt sin cos tanh sigmoid relu"
        " clamp clamp_min clamp_max sum mean matmul mm bmm linear einsum softmax log_softmax cat"
        " stack masked_fill gather scatter scatter_add index_add index_select repeat flip cumsum"
        " zeros ones empty full zeros_like ones_like empty_like full_like new_zeros new_ones"
        " new_empty new_full new_tensor tensor square reciprocal round floor ceil sum_to_size"
        " gt ge lt le eq ne tril triu log1p expm1 erf erfc tan atan asin acos sinh cosh softplus"
        " silu gelu elu leaky_relu hardtanh logsigmoid maximum minimum lerp addcmul addcdiv addmm"
        " dot mv outer var std norm prod amax amin argmax argmin logsumexp arange one_hot"
        " new conj tile roll repeat_interleave cumprod logcumsumexp argsort diag diag_embed atan2"
        " index_copy index_fill index_put masked_select take_along_dim addmv baddbmm nan_to_num"
    )
)
"""Ops that return a single tensor. An object with such a method is taken to be a tensor."""
TENSOR_RESULTS = ONE_TENSOR | (
    LEGACY_CONSTRUCTORS.union(OPERATIONS)
    - PIECES
    - frozenset(TUPLE_LENGTHS)
    - _words("size dim numel numpy tolist max min where any all nonzero")
)

TENSOR_METHODS = (
    ONE_TENSOR
    | VIEWS
    | CASTS
    | METADATA_METHODS
    | frozenset(SYNONYMS)
    | _words(
        "size dim numel item max min log2 log10 where any all trunc logical_and logical_or"
        " logical_not topk sort svd slogdet tolist isnan isinf isfinite"
        " inverse det logdet cholesky cross trace diff matrix_power matrix_exp median cummax"
        " nonzero masked_scatter rot90 erfinv lgamma digamma"
    )
)
"""A method with one of these names is taken for the tensor method, whatever it is called on."""

PURE_BUILTINS = _words(
    "print repr str format type id callable issubclass range enumerate zip reversed sorted any all"
    " round divmod slice iter set frozenset sum min max int len tuple list isinstance"
)

CTX_BUILTINS = _words(
    "metadata next_functions requires_grad name register_hook register_prehook to_save"
    " non_differentiable dirty_tensors materialize_grads saved_for_forward save_for_forward"
    " input_grad_buffers mark_shared_storage maybe_clear_saved_tensors apply"
)
