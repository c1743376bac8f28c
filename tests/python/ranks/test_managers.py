import concurrent.futures
import datetime
import os
import pickle
import queue
import re
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import assert_same, error_of, everyones, in_heap, ops

import userbuffers
from userbuffers import ErrorCode


def test_the_process_wide_manager_is_found_until_it_is_finalized(start, device):
    assert not userbuffers.is_initialized()
    manager = start(device)
    assert userbuffers.get_instance() is manager
    assert (manager.rank, manager.world_size) == (dist.get_rank(), dist.get_world_size())
    assert (manager.name, manager.device) == (None, device)
    assert error_of(start, device).code == ErrorCode.INVALID_STATE
    survivor = in_heap(torch.arange(5.0))

    assert error_of(userbuffers.finalize, manager).code == ErrorCode.INVALID_ARGUMENT
    userbuffers.finalize()
    userbuffers.finalize()
    assert_same(survivor, torch.arange(5.0))
    for call in [userbuffers.get_instance, manager.check, manager.usage]:
        assert error_of(call).code == ErrorCode.INVALID_STATE
    with pytest.raises(RuntimeError, match="no process-wide manager"):
        ops.barrier()
    assert start(device).usage().in_use == 0
    assert error_of(manager.check).code == ErrorCode.INVALID_STATE


def test_several_groups_work_at_once_by_name(start, device, world):
    rank, size = dist.get_rank(), dist.get_world_size()
    halves = [list(range(parity, size, 2)) for parity in range(min(2, size))]
    half = dist.new_subgroups_by_enumeration(halves)[0] if world is None else world.Split(rank % 2)
    start(device, name="all")
    assert start(device, half, name="half").world_size == len(halves[rank % 2])

    mine = in_heap(torch.tensor([rank + 1.0]), "half")
    assert ops.all_reduce(mine, group_name="half").item() == sum(r + 1 for r in halves[rank % 2])
    userbuffers.finalize("half")
    assert ops.all_reduce(mine, group_name="all").item() == size * (size + 1) / 2


def test_an_ordinal_means_a_gpu_as_it_does_to_pytorch(start):
    error = error_of(start, 99)
    assert "cuda" in str(error) or "device 99" in str(error)
    assert not userbuffers.is_initialized()


def test_options_take_python_values_and_the_spellings_of_the_variables(start):
    for timeout in [30, 29.9999, "30s", datetime.timedelta(seconds=30)]:
        manager = start("cpu", heap_size=3 << 20, timeout=timeout, algorithm="two_shot")
        assert manager.usage().capacity == 3 << 20
        userbuffers.finalize()


@pytest.mark.parametrize(
    "option",
    [
        {"heap_size": "much"},
        {"heap_size": -1},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"algorithm": "ring"},
        {"max_blocks": 1000},
        {"device": "meta"},
        {"device": torch.device("meta")},
        {"name": ""},
        {"on_error": "print"},
        {"group": "world"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_leaves_nothing(start, option):
    error = error_of(start, **{"device": "cpu", **option})
    assert error.code == ErrorCode.INVALID_ARGUMENT
    assert f"{next(iter(option))} is" in str(error)
    assert start("cpu").usage().capacity == 64 << 20


def test_a_tuning_table_is_loaded_and_a_damaged_one_refused(start, tmp_path):
    table = tmp_path / "tâble"
    table.write_text("tuning_table_version = 1\n")
    assert 'tâble": it is cut short' in str(error_of(start, "cpu", tuning_table=table))
    table.write_text("tuning_table_version = 1\nchecksum = none\n")
    assert str(table) in start("cpu", tuning_table=table).describe()


@pytest.mark.parametrize("bad", [1000, "many"])
def test_what_fails_on_one_rank_is_raised_on_all(start, peers, bad):
    error = error_of(start, "cpu", max_blocks=bad if dist.get_rank() == 1 else 1)
    assert (error.code, error.rank) == (ErrorCode.INVALID_ARGUMENT, 1)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.code, copy.rank) == (str(error), error.code, 1)


def test_reserve_adds_a_segment_whose_size_may_differ(start, device):
    manager = start(device, heap_size="2M")
    last = manager.world_size - 1
    error = error_of(manager.reserve, -1 if manager.rank == last else "2M")
    assert "size is '-1'" in str(error)
    assert (error.code, error.rank) == (ErrorCode.INVALID_ARGUMENT, last)
    manager.reserve("4M" if manager.rank == 0 else 6 << 20)
    large = in_heap(torch.ones(1 << 20))
    assert manager.find(large).segment == 1
    ops.all_reduce_out(large, large)
    assert (large == manager.world_size).all()


def test_an_abort_reaches_every_callback_and_later_call(start, device):
    errors = queue.Queue()
    manager = start(device, on_error=errors.put)
    dist.barrier()
    if manager.rank == 0:
        manager.abort("out of tokens")
    error = errors.get(timeout=60)
    assert (str(error), error.code) == ("rank 0 aborted: out of tokens", ErrorCode.ABORTED)
    assert error_of(manager.check).rank == 0
    with pytest.raises(RuntimeError, match="out of tokens"):
        ops.barrier()


class Unprintable:
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    ("reason", "text"),
    [
        (ValueError("bad batch"), "ValueError: bad batch"),
        (MemoryError(), "MemoryError"),
        (os.fsdecode(b"no file \xff"), "no file ?"),
        (Unprintable(), "Unprintable"),
    ],
    ids=["exception", "bare exception", "surrogate", "unprintable"],
)
def test_anything_will_do_as_the_reason_of_an_abort(start, reason, text):
    manager = start("cpu")
    dist.barrier()
    if manager.rank == 0:
        manager.abort(reason)
    with pytest.raises(RuntimeError, match=f"rank 0 aborted: {re.escape(text)}$"):
        ops.barrier()
    dist.barrier()


def test_owned_rows_are_those_that_the_collectives_expect(start):
    manager = start("cpu")
    for rows in range(8):
        whole = torch.arange(float(rows)).view(rows, 1)
        assert_same(ops.all_gather_rows(whole[manager.owned_rows(rows)], rows), whole)
    assert manager.owned_rows(7, manager.world_size - 1).stop == 7
    assert manager.owned_rows(torch.tensor(7)) == manager.owned_rows(7)
    assert "rank is -1" in str(error_of(manager.owned_rows, 7, -1))


def test_a_late_rank_is_named_after_the_time_out(start, device, peers):
    dist.barrier()
    manager = start(device)
    assert "timeout is 'soon'" in str(error_of(lambda: manager.set_timeout("soon")))
    manager.set_timeout(3)
    late = manager.world_size - 1

    def wait():
        ops.barrier()
        manager.synchronize()

    if manager.rank != late:
        with pytest.raises(RuntimeError, match=f"rank {late} timed out"):
            wait()
        assert error_of(manager.check).code == ErrorCode.TIMEOUT
    dist.barrier()


def test_other_threads_run_while_one_waits(manager, peers):
    """The peers come only once rank 0's other thread has met them."""

    def meet():
        time.sleep(0.3)
        met.append(everyones(os.getpid()))

    met = []
    other = threading.Thread(target=meet)
    other.start()
    if manager.rank != 0:
        other.join()
    ops.barrier()
    manager.synchronize()
    other.join()
    assert len(set(met[0])) == manager.world_size


def test_an_abort_reaches_a_call_that_outlives_its_manager(start, peers):
    manager = start("cpu")
    if manager.rank == 0:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiter = threads.submit(ops.barrier)
            time.sleep(1)
            userbuffers.finalize()
            manager.abort("the end")
            assert "rank 0 aborted: the end" in str(waiter.exception())
    dist.barrier()


def test_managers_leave_no_thread_or_descriptor_behind(start):
    def cycle():
        start("cpu", on_error=print)
        userbuffers.finalize()

    def held():
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    cycle()
    before = held()
    for _ in range(10):
        cycle()
    deadline = time.monotonic() + 30
    while any(now > then for now, then in zip(held(), before, strict=True)):
        assert time.monotonic() < deadline, (held(), before)
        time.sleep(0.01)
