"""What the interpreter knows about torch's operations, by name."""

from __future__ import annotations

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SYNONYMS = {
    "absolute": "abs",
    "arccos": "acos",
    "arcsin": "asin",
    "arctan": "atan",
    "clip": "clamp",
    "concat": "cat",
    "divide": "div",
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
NAMESPACES = ("torch", "torch.nn.functional", "torch.special", "torch.Tensor", "math")
NUMPY_ARITIES = {
    **dict.fromkeys(_words("exp expm1 log log1p sqrt square abs sign sin cos tan tanh arctan"), 1),
    **dict.fromkeys(_words("maximum minimum power matmul"), 2),
    **dict.fromkeys(_words("where clip"), 3),
    **dict.fromkeys(_words("sum mean"), 1),
}
"""NumPy's functions that agree with torch's, given this many positional arguments."""

VIEWS = _words(
    "view view_as t T mT transpose permute squeeze unsqueeze expand expand_as broadcast_to narrow"
    " select diagonal as_strided unfold movedim swapaxes detach data numpy from_numpy real imag"
    " chunk split unbind unflatten view_as_real view_as_complex"
)
REORDERS = _words("t T mT transpose permute movedim swapaxes expand expand_as broadcast_to")
"""Views that are hardly ever contiguous, so that `contiguous` and `reshape` copy them."""
VIEWS_OR_COPIES = _words("reshape reshape_as flatten ravel")
CASTS = _words("to type type_as float double half bfloat16 contiguous cpu cuda as_tensor")
INTEGER_CASTS = _words("int long short char byte")
QUANTISED_DTYPE = re.compile(r"torch\.(?:u?int\d*|long|short|float8\w*|\w*(?:Long|Int|Byte)Tensor)")
SAME_VALUES = _words("clone detach data item")
"""The result holds the same numbers in the same shape."""
SHAPED_LIKE_OTHER = _words("view_as reshape_as expand_as resize_as")

RESHAPES_IN_PLACE = _words("unsqueeze_ squeeze_ t_ transpose_ set_")
"""These change which elements a tensor stands for, and write none of them."""
METADATA_ATTRIBUTES = _words("dtype device layout is_cuda is_cpu is_sparse is_leaf")
METADATA_METHODS = _words("stride is_contiguous element_size is_floating_point is_complex data_ptr")
PLACEMENT_KEYWORDS = _words("device memory_format layout non_blocking requires_grad")

ONE_TENSOR = (
    (VIEWS - _words("chunk split unbind numpy"))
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
    )
)
"""These return a single tensor."""

TENSOR_METHODS = (
    ONE_TENSOR
    | VIEWS
    | CASTS
    | METADATA_METHODS
    | frozenset(SYNONYMS)
    | _words(
        "size dim numel item max min log2 log10 where any all trunc logical_and logical_or"
        " logical_not topk sort"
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
