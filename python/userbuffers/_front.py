"""Puts a native function in front of each operator, and gives it the rules for its rare cases.

PyTorch has no hook for a call that fails its schema, and its stable interface cannot reach
autograd. A Python kernel could reach it, but would cost each eager call several microseconds.
"""

from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext, detect_fake_mode
from torch.autograd.forward_ad import unpack_dual
from torch.utils._pytree import tree_leaves, tree_map_only

from userbuffers import _autograd, _native
from userbuffers._operators import (
    COLLECTIVES,
    Arguments,
    Keywords,
    inputs_and_outputs,
    overload_of,
    tensors_of,
)
from userbuffers._refusals import count_refusal


class _Rules:
    """src/adapters/torch/front.cpp reads these members and calls these methods."""

    def __init__(self, operator: str) -> None:
        self._operator = operator
        arguments = overload_of(operator)._schema.arguments
        self.outputs = [(index, one.name) for index, one in enumerate(arguments) if one.alias_info]
        self.takes_lists = any(one.type == torch.ListType.ofTensors() for one in arguments)
        self.hook_holder = _autograd.new_hook_holder()

    def count_refusal(self, arguments: Arguments, keywords: Keywords, error: BaseException) -> None:
        # A call that is only being traced has no peers, unless torch.compile was about to run it.
        # Errors of PyTorch's own classes only make the compiler take another way.
        was_due = CompileContext.try_get() is not None and type(error).__module__ == "builtins"
        if self._operator in COLLECTIVES and (was_due or detect_fake_mode(arguments) is None):
            count_refusal(keywords.get("group_name"), error)

    def refuse_tangents(self, arguments: Arguments, keywords: Keywords) -> None:
        """Forward-mode differentiation is under way."""
        for _, tensor in tensors_of(self._operator, arguments, keywords):
            if unpack_dual(tensor).tangent is not None:
                _autograd.refuse_gradient()

    def forbid_backward_through_outputs(self, arguments: Arguments, keywords: Keywords) -> bool:
        return _autograd.forbid_backward(*inputs_and_outputs(self._operator, arguments, keywords))

    def forbid_backward_through_results(
        self, arguments: Arguments, keywords: Keywords, results: Any
    ) -> Any:
        """For subclasses of Tensor, such as those that the compiler traces with."""
        results = tree_map_only(Tensor, Tensor.detach, results)
        inputs, _ = inputs_and_outputs(self._operator, arguments, keywords)
        _autograd.forbid_backward(inputs, tree_leaves(results))
        return results


def install() -> None:
    """It changes the operators' hashes, so it must run before anything else has used them."""
    for name in [*COLLECTIVES, "linear"]:
        packet, rules = getattr(torch.ops.userbuffers, name), _Rules(name)
        for operator in (packet, packet.default):
            operator._op = _native.make_front(operator._op, rules)
        torch.jit._builtins._register_builtin(packet._op, f"userbuffers::{name}")
