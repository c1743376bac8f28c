"""Tells Inductor the operators' order and strides, and keeps the heap out of its graphs' results.

The CUDA graphs of `mode="reduce-overhead"` keep track of what they return in a pool of PyTorch's
allocator, and refuse any other memory. Within a graph, tensors may be in the heap.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils._pytree import tree_leaves, tree_map_only

from userbuffers import _native, _registry
from userbuffers._import_hook import when_imported
from userbuffers._operators import FUNCTIONAL_FORMS, overload_of


def _lower(overload: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A collective copies an input that is not contiguous, and Inductor ignores the tags with which
    an ordered operator could say so."""
    from torch._inductor import ir
    from torch._inductor.lowering import fallback_handler

    # For the CPU, the C++ that PyTorch 2.11 writes for a prescribed layout does not always compile.
    tensors: list[Any] = [one for one in tree_leaves(arguments) if isinstance(one, ir.TensorBox)]
    if any(tensor.get_device().type != "cpu" for tensor in tensors):
        arguments = tree_map_only(ir.TensorBox, ir.ExternKernel.require_contiguous, arguments)
    return fallback_handler(overload)(*arguments, **keywords)


def _in_order(lower_with_effects: Callable[..., Any]) -> Callable[..., Any]:
    """Makes each ordered call wait for the one before it.

    PyTorch 2.11 notes that dependency under the name of the call's buffer, and then looks it up
    under the name of its operation. Its scheduler would swap calls wherever that saves memory.
    """

    @functools.wraps(lower_with_effects)
    def lower(*arguments: Any, **keywords: Any) -> Any:
        from torch._inductor import ir
        from torch._inductor.virtualized import V

        graph = V.graph
        previous, first_new = graph.effectful_ops.get(EffectType.ORDERED), len(graph.operations)
        result = lower_with_effects(*arguments, **keywords)
        for new in graph.operations[first_new:]:
            if previous is not None and isinstance(new, ir.ExternKernel):
                graph.additional_buffer_deps[new.get_operation_name()].add(previous.get_name())
        return result

    return lower


def _lower_storage_offset(tensor: object) -> object:
    """With dynamic shapes, this says where in its base an output lies. PyTorch 2.11 has no lowering
    for it, and may take the offset of a copy, which is 0."""
    from torch._inductor.virtualized import V

    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


def _add_lowerings(lowering: Any) -> None:
    with_effects = torch.ops.higher_order.with_effects
    lowering.lowerings[with_effects] = _in_order(lowering.lowerings[with_effects])
    lowering.lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, _lower_storage_offset)
    for overload in map(overload_of, [*FUNCTIONAL_FORMS, "send"]):
        lowering.add_needs_realized_inputs(overload)
        register = lowering.register_lowering(overload, type_promotion_kind=None)
        register(functools.partial(_lower, overload))


def _address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def returning_no_heap_memory(
    model: Callable[[list[Any]], Any],
) -> Callable[[list[Any]], Sequence[Any]]:
    """The same model, with a copy in place of each result that it has made in a heap."""

    def run(inputs: list[Any]) -> Any:
        # The model empties the list, so that it can free each input once it has used it.
        given = {_address_of(one) for one in inputs if isinstance(one, Tensor)}
        copies: dict[int, torch.UntypedStorage] = {}

        def out_of_heap(result: Tensor) -> Tensor:
            address = _address_of(result)
            if address in given or not _registry.is_in_a_heap(address):
                return result
            if address not in copies:  # Results that share memory go on sharing it.
                copies[address] = result.untyped_storage().clone()
            layout = result.storage_offset(), result.shape, result.stride()
            return result.new_empty(0).set_(copies[address], *layout)

        return tree_map_only(Tensor, out_of_heap, model(inputs))

    return run


def _wrap_graphed_models(cudagraph_trees: Any) -> None:
    """Every model passes through here, even one from a cache or a part of a partitioned one."""
    add_function = cudagraph_trees.CUDAGraphTreeManager.add_function

    @functools.wraps(add_function)
    def add_wrapped_function(trees: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        return add_function(trees, returning_no_heap_memory(model), *arguments, **keywords)

    cudagraph_trees.CUDAGraphTreeManager.add_function = add_wrapped_function


def _join_cache_key(config: Any) -> None:
    """The compiler's caches must not serve code that another version of this package has shaped."""
    # Newer PyTorch keeps a setting for each thread, and makes it from the default.
    setting = "unsafe_marked_cacheable_functions"
    for functions in (config._config[setting].default, getattr(config, setting)):
        functions["userbuffers"] = _native.version


def register() -> None:
    when_imported("torch._inductor.config", _join_cache_key)
    when_imported("torch._inductor.lowering", _add_lowerings)
    when_imported("torch._inductor.cudagraph_trees", _wrap_graphed_models)
