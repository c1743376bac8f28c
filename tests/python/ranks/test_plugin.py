"""The part of the engines' plug-in that knows no engine."""

import datetime
import logging
import os
import pathlib
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import assert_same, everyones, parts, total

import userbuffers
import userbuffers_plugin
from userbuffers_plugin import _agreement, _carrier, _start

logger = logging.getLogger("engine")


@pytest.fixture
def group(peers):
    group = dist.new_group(backend="gloo")
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.fixture
def carrier(group, device):
    carrier = _start.start(group, device, logger, None)
    yield carrier
    if carrier.is_open:
        carrier.manager.synchronize()
    dist.barrier()
    carrier.close()


@pytest.fixture(params=["sglang", "vllm"])
def engine(request):
    return request.param


def only_line(caplog):
    (only,) = (line for lines in everyones(caplog.messages) for line in lines)
    return only


def run_entry_point(engine, **variables):
    program = f"import sys, userbuffers_plugin as p; p.into_{engine}(); print(*sys.modules)"
    folder = pathlib.Path(userbuffers_plugin.__file__).parents[1]
    environment = {**os.environ, **variables}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("variables", [{}, {"USERBUFFERS_PLUGIN": "Off"}], ids=["unset", "off"])
def test_without_the_setting_nothing_heavy_is_imported(engine, variables):
    modules = run_entry_point(engine, **variables).stdout.split()
    assert [name for name in modules if name.startswith(("userbuffers", "torch", engine))] == [
        "userbuffers_plugin"
    ]


def test_a_bad_value_of_the_setting_is_an_error(engine):
    errors = run_entry_point(engine, USERBUFFERS_PLUGIN="onn").stderr
    assert "USERBUFFERS_PLUGIN is 'onn', but must be on or off" in errors


def test_an_engine_without_the_hooks_gets_one_warning(engine, monkeypatch, caplog):
    monkeypatch.setenv("USERBUFFERS_PLUGIN", "on")
    monkeypatch.setitem(sys.modules, engine, None)
    for _ in range(2):
        getattr(userbuffers_plugin, f"into_{engine}")()
    (warning,) = caplog.messages
    assert f"this version of {engine} has no {engine}." in warning.lower()


def test_calls_are_carried_and_counted_without_a_heap(carrier, device):
    inputs = parts((6, 40))
    mine = inputs[dist.get_rank()].to(device)
    assert carrier.takes(mine, to_sum=True)
    assert_same(carrier.all_reduce(mine), total(inputs))
    assert_same(carrier.all_gather(mine, -1), torch.cat(inputs, -1))
    _, residual = carrier.all_reduce_rms_norm(mine, None, torch.ones_like(mine[0]), 1e-5)
    assert_same(residual, total(inputs))
    assert not carrier.takes(mine.bool(), to_sum=True)
    assert str(carrier.counts) == (
        "carried 3 calls, fused 1 of them, and declined 1 for a sum of torch.bool"
    )
    assert carrier.manager.usage().capacity == 0


def test_calls_can_write_into_the_engines_tensors_whatever_their_strides(carrier, device):
    size, rank = dist.get_world_size(), dist.get_rank()
    inputs = parts((2 * size, 40))
    mine = inputs[rank].to(device, copy=True)
    whole = mine.new_empty(40, 2 * size * size).t()
    carrier.all_gather_into(whole, mine)
    assert_same(whole, torch.cat(inputs))
    part = mine.new_empty(80)
    carrier.reduce_scatter_into(part, mine)
    assert_same(part, total(inputs).chunk(size)[rank].flatten())
    carrier.all_reduce_into(mine, mine)
    assert_same(mine, total(inputs))
    assert carrier.counts.carried == 3


def test_all_open_carriers_sleep_and_wake_together(carrier, group, device):
    closed, second = (_start.start(group, device, logger, None) for _ in range(2))
    dist.barrier()
    closed.close()
    inputs = parts((6, 40))
    mine = inputs[dist.get_rank()].to(device)
    for _ in range(2):
        _carrier.suspend_all()
    for one in (carrier, second):
        with pytest.raises(RuntimeError, match="asleep"):
            one.all_reduce(mine)
    for _ in range(2):
        _carrier.resume_all()
    for one in (carrier, second):
        assert_same(one.all_reduce(mine), total(inputs))
    dist.barrier()
    second.close()


def test_a_group_that_cannot_wake_leaves_no_other_group_waiting(
    carrier, group, device, monkeypatch
):
    def lack_memory():
        raise userbuffers.Error("the GPU is full", userbuffers.ErrorCode.OUT_OF_MEMORY)

    second = _start.start(group, device, logger, None)
    _carrier.suspend_all()
    with monkeypatch.context() as patch:
        patch.setattr(carrier.manager, "resume", lack_memory)
        with pytest.raises(userbuffers.Error, match="is full"):
            _carrier.resume_all()
    inputs = parts((6, 40))
    assert_same(second.all_reduce(inputs[dist.get_rank()].to(device)), total(inputs))
    _carrier.resume_all()
    dist.barrier()
    second.close()


def test_a_carrier_that_cannot_sleep_says_so_and_carries_on(carrier, caplog, monkeypatch):
    def refuse():
        raise userbuffers.Error("NCCL owns the addresses", userbuffers.ErrorCode.UNSUPPORTED)

    monkeypatch.setattr(carrier.manager, "suspend", refuse)
    carrier.suspend()
    carrier.resume()
    assert only_line(caplog) == "userbuffers keeps its memory: NCCL owns the addresses"


def test_one_rank_logs_the_counts_once_at_the_end(carrier, caplog):
    caplog.set_level(logging.INFO, logger.name)
    dist.barrier()
    carrier.close()
    carrier.close()
    assert only_line(caplog) == "userbuffers carried 0 calls, fused 0 of them, and declined none"
    assert not userbuffers.is_initialized(carrier.manager.name)


@pytest.mark.parametrize(("variable", "expected"), [(None, "60min"), ("90s", None)])
def test_the_time_out_outlasts_a_long_warm_up_unless_it_is_set(
    group, monkeypatch, variable, expected
):
    given, initialize = {}, userbuffers.initialize

    def watched(*arguments, **options):
        given.update(options)
        return initialize(*arguments, **options)

    monkeypatch.setattr(userbuffers, "initialize", watched)
    if variable:
        monkeypatch.setenv("USERBUFFERS_TIMEOUT", variable)
    carrier = _start.start(group, torch.device("cpu"), logger, None)
    dist.barrier()
    carrier.close()
    assert given.get("timeout") == expected


def test_the_objection_of_one_rank_makes_all_decline(group, caplog):
    objection = "a hook is missing" if dist.get_rank() == 1 else None
    assert _start.start(group, torch.device("cpu"), logger, objection) is None
    assert only_line(caplog).endswith("runs without it: on rank 1, a hook is missing")


def test_all_decline_where_one_rank_cannot_import_the_library(group, caplog, monkeypatch):
    if dist.get_rank() == 1:
        monkeypatch.setitem(sys.modules, "userbuffers", None)
    assert _start.start(group, torch.device("cpu"), logger, None) is None
    assert "on rank 1, userbuffers cannot be imported" in only_line(caplog)


def test_all_decline_across_nodes(group, caplog, monkeypatch):
    monkeypatch.setenv("USERBUFFERS_NODE_ID", f"node{dist.get_rank()}")
    assert _start.start(group, torch.device("cpu"), logger, None) is None
    assert "node" in only_line(caplog)


def test_a_bad_setting_of_the_library_is_an_error(group, monkeypatch):
    monkeypatch.setenv("USERBUFFERS_ALGORITHM", "fastest")
    with pytest.raises(userbuffers.Error, match="fastest"):
        _start.start(group, torch.device("cpu"), logger, None)


@pytest.mark.parametrize("comes_late", [False, True], ids=["never", "late"])
def test_a_rank_without_the_plugin_is_named(group, caplog, monkeypatch, comes_late):
    monkeypatch.setattr(_agreement, "PATIENCE", datetime.timedelta(seconds=1))
    if dist.get_rank() > 0:
        assert _start.start(group, torch.device("cpu"), logger, None) is None
    dist.barrier(group)  # The engine's own next call is not disturbed.
    if dist.get_rank() == 0 and comes_late:
        assert _start.start(group, torch.device("cpu"), logger, None) is None
    assert "rank 0 has not loaded the plug-in" in only_line(caplog)


def test_a_rank_without_the_plugin_is_also_named_where_the_store_is_a_file(tmp_path, monkeypatch):
    """The workers of `vllm serve` meet in a file."""
    monkeypatch.setattr(_agreement, "PATIENCE", datetime.timedelta(seconds=1))
    group = dist.ProcessGroup(dist.FileStore(str(tmp_path / "store"), 2), 0, 2)
    assert "rank 1 has not loaded the plug-in" in _agreement.agree(group, None).objection


def test_the_library_knows_the_name_of_the_setting():
    """In a process of its own, since the library warns only once."""
    program = """
import torch.distributed as dist, userbuffers
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
userbuffers.initialize(device="cpu", heap_size=0)
dist.destroy_process_group()
"""
    environment = {**os.environ, "USERBUFFERS_PLUGIN": "on", "USERBUFFERS_PLUGN": "on"}
    command = [sys.executable, "-c", program]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    (warning,) = (line for line in errors.splitlines() if "is not a setting" in line)
    assert "USERBUFFERS_PLUGN is not" in warning
    assert warning.endswith("the nearest is USERBUFFERS_PLUGIN")
