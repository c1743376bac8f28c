"""examples/llama.py against the unsharded transformers model."""

import copy
import gc
import pathlib
import random
import runpy

import pytest
import torch
import torch.distributed as dist
import transformers
from support import everyones

EXAMPLE = runpy.run_path(str(pathlib.Path(__file__).parents[3] / "examples/llama.py"))


def assert_same_tokens(manager, model, prompt, count):
    """Each partial sum is left to the garbage collector, which each rank runs when it likes."""
    expected = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
    )[0, prompt.shape[1] :].tolist()
    sharded = EXAMPLE["ShardedLlama"](copy.deepcopy(model), manager)
    own, offsets = random.Random(manager.rank), []

    def litter(_module, _inputs, partial):
        offsets.append(manager.find(partial).offset)
        cycle = [partial]
        cycle.append(cycle)
        if own.random() < 0.1:
            gc.collect(1)

    for layer in sharded.model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(litter)
        layer.mlp.down_proj.register_forward_hook(litter)
    gc.disable()
    try:
        assert list(sharded.generate(prompt, count)) == expected
    finally:
        gc.enable()
    assert len(set(everyones(tuple(offsets)))) == manager.world_size
    assert manager.usage().staged_calls == 0
    return expected


def test_a_random_model_with_biases_generates_the_same_tokens(manager):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=1001,
        hidden_size=192,
        intermediate_size=301,
        num_hidden_layers=2,
        num_attention_heads=12,
        num_key_value_heads=6,
        attention_bias=True,
        mlp_bias=True,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    prompt = torch.arange(9, device=manager.device)[None]
    assert len(set(assert_same_tokens(manager, model.to(manager.device), prompt, 20))) > 5


def test_smollm2_generates_the_same_tokens(start):
    if 3 % dist.get_world_size() != 0:
        pytest.skip("its heads split 3 ways")
    name = EXAMPLE["DEFAULT_MODEL"]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        model = None
    if not all(everyones(model is not None)):
        pytest.skip(f"{name} cannot be downloaded")
    prompt = EXAMPLE["encode"](tokenizer, "What is the capital of France?")
    assert "Paris" in tokenizer.decode(assert_same_tokens(start("cpu"), model, prompt, 32))
