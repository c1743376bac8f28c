"""A bad argument is named, and nothing is launched: the next call works."""

import pytest
import torch
from support import assert_same, ops


def refusals(manager):
    """Each is a call, and the start of its message."""

    def new(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=manager.device)

    x, row, one = new(6, 256), new(256), new(1)
    fp8, half = new(6, 256).to(torch.float8_e4m3fn), new(6, 256, dtype=torch.float16)
    transposed = new(256, 6).t()

    def freed(*shape, first=0, kept=0, turned=False):
        """A view of a tensor whose storage has been resized, as offloading does."""
        whole = new(*shape)
        view = whole.t() if turned else whole[first:]
        whole.untyped_storage().resize_(kept)
        return view

    def norm(input=x, weight=row, epsilon=1e-5, **options):
        return lambda: ops.all_reduce_rms_norm(input, weight, epsilon, **options)

    def quantize(kind, quantized=fp8, scales=None, **options):
        return lambda: ops.all_reduce_rms_norm_quantize_out(
            x, quantized, scales, row, 1e-5, kind, **options
        )

    def create(*shape):
        return lambda: ops.create_userbuffers_tensor(shape, torch.float32)

    return [
        (lambda: ops.all_reduce(freed(6, 256)), r"input has a storage of 0 bytes, .* needs 6144"),
        (lambda: ops.all_reduce(freed(7, 256, first=1)), "input has a storage of 0 bytes"),
        (
            lambda: ops.all_reduce(freed(6, 256, kept=6140, turned=True)),
            "input has a storage of 6140",
        ),
        (lambda: ops.all_reduce_out(x, freed(6, 256)), "output has a storage of 0 bytes"),
        (norm(residual=freed(6, 256)), "residual has a storage of 0 bytes"),
        (norm(bias=freed(256)), "bias has a storage of 0 bytes"),
        (lambda: ops.linear(x, freed(4, 256)), "weight has a storage of 0 bytes"),
        (lambda: ops.all_reduce(x.to_sparse()), "input must have the layout torch.strided"),
        (lambda: ops.all_reduce(x.short()), "input has the dtype torch.int16, but must have"),
        (lambda: ops.all_reduce(x, scale=2), "scale is 2, but only the op 'premul_sum'"),
        (lambda: ops.all_reduce(x.int(), "premul_sum"), ".*premul.sum"),
        (lambda: ops.all_reduce(x.bool(), "avg"), ".*avg"),
        (lambda: ops.all_reduce(x, "product"), "op is 'product', but takes: 'sum', 'avg'"),
        (
            lambda: ops.all_reduce(x, group_name="tp"),
            "group_name is 'tp', and no manager or sub-group has that name",
        ),
        (lambda: ops.all_reduce(x, group_name=""), "group_name is ''"),
        (lambda: ops.all_reduce_out(x, half), "output has the dtype torch.float16"),
        (lambda: ops.all_reduce_out(x, row), r"output has the shape \(256,\), .* \(6, 256\)"),
        (lambda: ops.all_reduce_out(x, transposed), r"output must be contiguous.* \(1, 6\)"),
        (lambda: ops.all_reduce_out(x[:2], x[1:3]), "the input .* and the output .* overlap"),
        (lambda: ops.reduce_scatter(new(), manager.world_size), r"input has the shape \(\)"),
        (lambda: ops.reduce_scatter(x, 6), "world_size is 6, but the group has"),
        (lambda: ops.all_gather(x, 6), "world_size is 6, but the group has"),
        (lambda: ops.broadcast_out(x.cfloat(), x.cfloat().conj(), 0), "output is a conjugated"),
        (lambda: ops.all_reduce_out(x, torch._neg_view(new(6, 256))), "output is a conjugated or"),
        (lambda: ops.all_gather_out(x, row), "output has the shape"),
        (lambda: ops.all_gather_rows(x, 1), "input has the shape .* this rank owns"),
        (lambda: ops.all_reduce(x, "sum", 7), ".* takes 2 positional argument"),
        (lambda: ops.all_gather_rows(x, -1), "rows is -1"),
        (lambda: ops.broadcast(x, 1 << 32), "root is 4294967296"),
        (norm(input=x.double()), "input has the dtype torch.float64"),
        (norm(input=new(2, 0), weight=new(0)), "input of the shape .* hidden size 0"),
        (norm(weight=new(255)), "weight has the shape"),
        (norm(weight=row.half()), "weight has the dtype torch.float16, .* torch.float32$"),
        (norm(epsilon=0.0), "input .* the epsilon 0 is not"),
        (norm(residual=half), "residual has the dtype"),
        (
            lambda: ops.all_reduce_rms_norm_out(x, x, row, 1e-5, x, transposed),
            "residual_out must be contiguous",
        ),
        (norm(residual=new(7, 256), sharded_residual=True), "residual has the shape"),
        (norm(sharded_residual=True), "residual is None"),
        (norm(bias=x), "bias has the shape"),
        (quantize("int8"), "quantization is 'int8', but takes"),
        (quantize("none"), "quantization is 'none'"),
        (quantize("fp8_static"), "global_scale is needed"),
        (quantize("fp8_static", global_scale=row), "global_scale has the shape"),
        (quantize("fp8_static", half, global_scale=one), "quantized has the dtype"),
        (quantize("fp8_per_token", global_scale=one), "global_scale must be None"),
        (quantize("fp8_per_token"), "scales is None"),
        (quantize("fp8_per_token", scales=new(6)), r"scales has the shape \(6,\), .* \(6, 1\)"),
        (quantize("fp8_per_token", scale_layout="swizzled"), "input .* the scale_layout swizzled"),
        (
            quantize("fp8_per_group", scales=new(6, 2), scale_layout="column_major"),
            r"scales has the strides \(2, 1\)",
        ),
        (quantize("nvfp4", global_scale=one), "quantized has the dtype .* torch.uint8"),
        (lambda: ops.linear(x, new(4, 255)), r"weight has the shape \(4, 255\), .* \(4, 256\)"),
        (lambda: ops.linear(x, half), "weight has the dtype"),
        (lambda: ops.linear(x, x, row), "bias has the shape"),
        (create(2, -1), r"shape is \(2, -1\), which has a negative size"),
        (create(1 << 40, 1 << 40), "shape is .* overflows"),
        (create(1 << 30), "the heap is full"),
    ]


def refusals_of_exchanges(manager):
    ranks, rank = manager.world_size, manager.rank
    x = torch.ones(2 * ranks, 4, device=manager.device)
    twos, ids = [2] * ranks, torch.zeros_like(x[:2], dtype=torch.int32)
    received_ids = ids.repeat(ranks, 1)
    routing = ids.new_empty(manager.routing_size(8, 2, 4), dtype=torch.int64)

    def dispatch(inputs=(), ids=ids, experts=8, capacity=2, ranks=ranks):
        return lambda: ops.dispatch(inputs, ids, experts, capacity, ranks)

    def dispatch_out(outputs, received_ids=received_ids, routing=routing):
        return lambda: ops.dispatch_out([x[:2].clone()], ids, outputs, received_ids, routing, 8)

    return [
        (lambda: ops.all_to_all(x[0, 0]), r"input has the shape \(\)"),
        (lambda: ops.all_to_all_out(x, x), ".*overlap"),
        (lambda: ops.all_to_all_v(x, [], twos), r"send_sizes is \(\), but must have a size for"),
        (lambda: ops.all_to_all_v(x, twos, [-1] * ranks), "recv_sizes .* has a negative size"),
        (lambda: ops.all_to_all_v(x, twos, [1 << 62] * ranks), "recv_sizes .* overflows"),
        (lambda: ops.all_to_all_v(x, [1] * ranks, twos), "input .* but send_sizes add up to"),
        (lambda: ops.all_to_all_v_out(x, x[1:].clone(), twos, twos), "output has the shape"),
        (lambda: ops.all_gather_v(x[:1], twos), rf"input .* but sizes\[{rank}\] is 2"),
        (lambda: ops.reduce_scatter_v(x[1:], twos, rank), "input .* but sizes add up to"),
        (lambda: ops.reduce_scatter_v(x, twos, rank + 1), f"rank is .* this is rank {rank}"),
        (lambda: ops.send(x, ranks), f"peer is {ranks}, but must be from 0"),
        (lambda: ops.send(x.cfloat().conj(), 0), "input is a conjugated"),
        (lambda: ops.recv((-1,), torch.float32, 0), "shape .* has a negative size"),
        (lambda: ops.recv_out(x.t(), 0), "output must be contiguous"),
        (lambda: ops.send_recv([x], [], [], []), r"send_peers is \(\), but must have a rank"),
        (lambda: ops.send_recv([], [], [x], [-1]), r"recv_peers\[0\] is -1"),
        (lambda: ops.send_recv([], [], [x, x.t()], [0, 0]), r"outputs\[1\] must be contiguous"),
        (lambda: ops.send_recv([x, x.to("meta")], [0, 0], [], []), r"inputs\[1\] is on meta"),
        (lambda: manager.isend(x, -1), "peer is -1"),
        (lambda: manager.irecv(x.t(), 0), "output must be contiguous"),
        (lambda: manager.wait([x]), r"requests\[0\] is tensor"),
        (dispatch(ids=ids.float()), "expert_ids has the dtype torch.float32"),
        (dispatch(ids=ids[0]), r"expert_ids has the shape \(4,\), .* \(tokens, top_k\)"),
        (dispatch(capacity=1), "expert_ids has 2 tokens, but the capacity is 1"),
        (dispatch(capacity=-1), "capacity is -1"),
        (dispatch(experts=(1 << 32) + 8), "experts is 4294967304"),
        (dispatch(ranks=ranks + 1), "world_size is"),
        (dispatch([x[:2]] * 5), "inputs has 5 tensors, but may have 4"),
        (dispatch([x[:2], x[:1]]), r"inputs\[1\] has the shape \(1, 4\), .* \(2, 4\)"),
        (dispatch_out([]), "outputs has 0 tensors, but inputs has 1"),
        (dispatch_out([x.half()]), r"outputs\[0\] has the dtype"),
        (dispatch_out([x], received_ids=received_ids.long()), "received_ids has the dtype"),
        (dispatch_out([x], routing=routing[1:]), "routing has the shape"),
        (lambda: ops.combine(x.double(), routing, ids, 8), "input has the dtype"),
        (lambda: ops.combine(x[:0], routing, ids, 8), "input .* ranks times the capacity"),
        (lambda: ops.combine(x, routing.int(), ids, 8), "routing has the dtype"),
        (lambda: ops.combine_out(x, x[:1].clone(), routing, ids, 8), "output has the shape"),
    ]


def assert_still_works(manager):
    ones = torch.ones(3, device=manager.device)
    assert_same(ops.all_reduce(ones), ones * manager.world_size)


def test_a_wrong_type_shape_stride_or_choice_is_named(manager):
    for call, message in [*refusals(manager), *refusals_of_exchanges(manager)]:
        with pytest.raises(RuntimeError, match=f"^{message}"):
            call()
    assert manager.usage().in_use == 0
    assert_still_works(manager)


def test_rows_that_the_ranks_do_not_divide_are_refused(manager):
    if manager.world_size == 1:
        pytest.skip("it takes peers")
    with pytest.raises(RuntimeError, match=r"^input has the shape \(7, 6\), but its first size"):
        ops.reduce_scatter(torch.ones(7, 6, device=manager.device), manager.world_size)


def test_a_tensor_on_the_wrong_device_is_named(gpu, manager):
    right = torch.ones(4, device=manager.device)
    wrong = torch.ones(4, device=gpu if manager.device.type == "cpu" else "cpu")
    where = f"is on {wrong.device}, but the group's manager is on {manager.device}"
    with pytest.raises(RuntimeError, match=f"^input {where}"):
        ops.all_reduce(wrong)
    with pytest.raises(RuntimeError, match=f"^output {where}"):
        ops.all_reduce_out(right, wrong)
    with pytest.raises(RuntimeError, match=f"^weight {where}"):
        ops.all_reduce_rms_norm(right, wrong, 1e-5)
    assert_still_works(manager)


def test_a_meta_tensor_beside_real_ones_is_named(manager):
    real, meta = torch.ones(4, device=manager.device), torch.ones(4, device="meta")
    with pytest.raises(RuntimeError, match=r"^output is on meta"):
        ops.all_reduce_out(real, meta)
    with pytest.raises(RuntimeError, match=r"^weight is on meta"):
        ops.all_reduce_rms_norm(real, meta, 1e-5)
