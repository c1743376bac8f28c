"""Every rank runs these tests under torchrun, in a world of the backend "userbuffers"."""

import datetime
import os
import tempfile

import pytest
import torch
import torch.distributed as dist

import userbuffers  # noqa: F401

TIMEOUT = datetime.timedelta(seconds=120)


@pytest.fixture(scope="session", autouse=True)
def world(tmp_path_factory):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp())
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("userbuffers", timeout=TIMEOUT)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def gloo(world):
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def size():
    return dist.get_world_size()


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["blocking", "wait", "future"])
def call(request):
    """Makes a collective call in each of its forms, and waits for it."""

    def make(collective, *arguments, **keywords):
        work = collective(*arguments, **keywords, async_op=request.param != "blocking")
        if request.param == "blocking":
            assert work is None
        elif request.param == "future" and isinstance(work, dist.Work):
            work.get_future().wait()
        else:
            work.wait()

    return make
