"""Every place where a name in the user's code has a say.

Comments never decide a verdict, and most names do not either. These are the exceptions. Each
matches whole words, so `breakfast` is not `fast`, and states its effect.
"""

from __future__ import annotations

import functools
import re


@functools.lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """The lower-case words of a dotted, snake-case or camel-case name, without digits."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


class Words:
    """`name in Words("a b_c")` holds if the name has the word `a`, or `b` followed by `c`."""

    def __init__(self, phrases: str) -> None:
        self._phrases = [f"_{phrase}_" for phrase in phrases.split()]

    def __contains__(self, name: object) -> bool:
        spelt = f"_{'_'.join(words_of(str(name)))}_"
        return any(phrase in spelt for phrase in self._phrases)


# Conventions of Python and torch, which `check` relies on.


def is_private(name: str) -> bool:
    """All callers of a private Function are taken to be in its file. Lowers to a note."""
    return name.startswith("_") and not name.endswith("__")


def is_context(name: str) -> bool:
    """Whether forward's first parameter is ctx, where no code shows it. If it is not, the class
    is a base whose subclasses add `setup_context`, and its methods are checked with theirs."""
    return "ctx" in name or name in ("self", "context", "_")


def is_class(name: str) -> bool:
    """A call of a capitalised name makes a new object, so state kept on it is not shared."""
    return name.lstrip("_")[:1].isupper()


_GRADIENT_AFFIXES = (r"grads?_?(\w+)", r"(\w+?)_?grads?", r"[dg]_?(\w+)", r"d\w*_d(\w+)")


def differentiated_names(name: str) -> list[str]:
    """What `grad_x`, `x_grad`, `dx` or `dl_dx` may be the gradient of. Raises a warning if such a
    name is in another input's slot and the gradient cannot be derived."""
    return [match[1] for affix in _GRADIENT_AFFIXES if (match := re.fullmatch(affix, name))]


INCOMING_GRADIENTS = ("grad_output", "grad_out", "dy")
"""The usual names of the incoming gradient, which say nothing about any input."""

GRADIENT_ATTRIBUTES = Words("grad grads gradient gradients")
"""An attribute such as `weight.main_grad` is an accumulator, which backward is meant to write."""

# What the name of a function says that it does. The names of variables never count for these.

TRANSPARENT_DECORATORS = Words(
    "staticmethod classmethod override custom_fwd custom_bwd once_differentiable contiguous"
    " input_guard no_grad enable_grad autocast compile compiler script fuser nvtx record_function"
    " custom_op triton_op"
)
"""Decorators that leave arguments, results and ctx as they are, so the function is followed."""

LAYOUT_FUNCTIONS = Words("contiguous contig ascontiguousarray")
"""A function that is taken to make a tensor contiguous, or to test that it is."""

PADDING_FUNCTIONS = Words("pad padded padding")
"""A function that is taken to round a size up to a multiple of the kernel's block."""

AUTOCAST_FUNCTIONS = Words("autocast")
"""A function or decorator that is taken to restore the autocast state."""

# What the name of an input suggests. These only lower a finding to a note that says so.

MODE_OPTIONS = Words("train training grad grads infer inference eval save backward bwd")
"""An option that tells forward whether a backward will follow."""

IN_PLACE_OPTIONS = Words("inplace in_place")
"""An option by which the caller gives up a tensor, so that backward may overwrite it."""

PARAMETER_INPUTS = Words("weight weights bias gamma beta w b")
"""An input that is a module's parameter, and so is contiguous in practice."""

CHOOSES_GRADIENT = Words(
    "grad grads gradient backward bwd train training detach differentiable approx approximate exact"
    " surrogate straight ste clip clamp hard stop freeze frozen"
)
"""A flag that leaves forward as it is, and asks for another gradient on purpose."""

TRAINING_FLAGS = Words("train training")
"""A flag without which no backward is expected."""

DESCRIBES_INPUT = Words(
    "log logits prob probs normalised normalized softmax unit assume sym symmetric hermitian upper"
    " lower"
)
"""An option that says what the inputs are, so that it cannot be varied without them."""

EXPERTS = Words("expert experts")
"""A parameter that each rank may own, so that its copies need not stay equal."""

# Which of a module's arguments `--expect-independent` and `--expect-causal` leave out.

SHARED_INPUTS = Words(
    "mask masks bias biases cache caches cached past pos_emb pos_embed pos_embedding pos_ids"
    " position_embedding position_embeddings position_ids freqs edge_index"
)
"""An argument that all samples share, even when one of its sizes is that of the batch."""

DECODED_INPUTS = Words("tgt trg dec decoder")
"""What a decoder must be causal in. If there is such an argument, the others are left out."""

CONTEXT_INPUTS = Words("memory enc encoder context")
"""What a decoder is conditioned on, and may see all of."""

# What orders the search for inputs. `runtime/search/invent/choices.py` has the usual values by
# name, which are only where the search starts.

AXIS_OPTIONS = Words("dim dims axis axes")
"""An integer that is not resized along with an axis whose length it happens to equal."""
