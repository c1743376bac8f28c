"""The examples and the benchmark, started as their docs say."""

import json
import pathlib
import re
import subprocess
import sys

import huggingface_hub
import pytest

ROOT = pathlib.Path(__file__).parents[3]


def torchrun(ranks, script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launcher, *loopback, ROOT / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


@pytest.fixture
def checkpoint():
    try:
        return huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(str(error))


def test_the_example_answers_once(checkpoint):
    done = torchrun(3, "examples/llama.py", "--model", checkpoint, "What is the capital of France?")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The capital of France is Paris") == 1


def test_the_example_says_why_a_model_does_not_split(checkpoint):
    done = torchrun(2, "examples/llama.py", "--model", checkpoint, "Hello")
    assert done.returncode != 0
    assert "2 ranks do not divide the model's 3 key-value heads" in done.stderr


def test_the_layer_of_experts_agrees_with_the_unsplit_one():
    done = torchrun(3, "examples/moe.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("8 experts over 3 ranks agree with the unsplit layer") == 1


def test_the_server_replaces_a_killed_worker_and_answers_every_request():
    command = [sys.executable, ROOT / "examples/server.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    killed, recovered, checked = done.stdout.splitlines()
    assert killed.startswith("Worker 2 was killed")
    assert re.fullmatch("The workers have recovered, and resume from step [78]", recovered)
    assert checked == "All 20 answers are right"


def test_the_benchmark_checks_and_times_each_implementation():
    small = ["--device=cpu", "--layers=2", "--hidden=512", "--batches=3", "--rounds=1"]
    done = torchrun(2, "bench/pytorch/main.py", *small)
    assert done.returncode == 0, done.stderr
    for implementation in ["userbuffers", "gloo"]:
        assert re.search(rf"^ +3 +{implementation} +[\d.]+ +[\d.]+ +0\.0\d+$", done.stdout, re.M)
    assert re.search(r"^torch.distributed.all_reduce +[\d.]+$", done.stdout, re.M)


def test_the_benchmark_of_backends_checks_and_times_both():
    done = torchrun(2, "bench/pytorch/backends.py", "--device=cpu", "--sizes", "16", "--rounds=1")
    assert done.returncode == 0, done.stderr
    assert re.search(r"^ +16 +[\d.]+ +[\d.]+ +[\d.]+$", done.stdout, re.M)
    assert re.search(r"^# Geometric mean of the ratios: [\d.]+$", done.stdout, re.M)


def test_the_sweep_checks_and_times_each_size(tmp_path):
    small = ["--device=cpu", "--sizes", "16", "4096", "--calls=2", "--rounds=1"]
    done = torchrun(2, "bench/pytorch/sweep.py", *small, "--json", tmp_path / "times")
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "times").read_text())["rows"]
    assert [(row["size"], *row["results"]) for row in rows] == [
        (16, "gloo", "userbuffers"),
        (4096, "gloo", "userbuffers"),
    ]
    assert rows[1]["results"]["userbuffers"]["in_place"]["time_us"] > 0
