"""Drives SGLang's real layers in the way that each version's models do."""

import importlib.metadata

import torch
import torch.distributed as dist
import transformers

IS_OLD = importlib.metadata.version("sglang").startswith("0.5.")
HIDDEN = 4096
CONFIG = transformers.Qwen3Config(
    architectures=["Qwen3ForCausalLM"],
    vocab_size=64,
    hidden_size=HIDDEN,
    intermediate_size=16,
    num_hidden_layers=3,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=8,
)


def parts(*shape, dtype=torch.float32):
    """Each rank's input, of small whole numbers."""
    numbers = torch.arange(torch.Size(shape).numel()).reshape(shape) % 61
    return [(numbers * (rank + 1)).to(dtype) for rank in range(dist.get_world_size())]


def batch_of(rows):
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    zeros = torch.zeros(rows, dtype=torch.int64)
    return ForwardBatch(
        forward_mode=ForwardMode.DECODE,
        batch_size=rows,
        input_ids=zeros,
        req_pool_indices=zeros,
        seq_lens=zeros,
        out_cache_loc=zeros,
        seq_lens_sum=0,
    )


class Partial(torch.nn.Module):
    """In place of attention or an MLP: a real row-parallel layer, whose product is `rank + 1`."""

    def __init__(self, reduce_results):
        from sglang.srt.layers.linear import RowParallelLinear

        super().__init__()
        self.linear = RowParallelLinear(
            dist.get_world_size(), HIDDEN, bias=False, reduce_results=reduce_results
        )
        self.linear.weight.data.fill_(dist.get_rank() + 1)

    def forward(self, hidden_states, forward_batch=None, positions=None):
        return self.linear(torch.ones_like(hidden_states[:, :1]))[0]


class Stack:
    """Three real decoder layers, whose attention and MLP each add 1 + 2 to the hidden state.

    They are layers that leave their MLP's sum to the next layer when SGLang lets them.
    """

    def __init__(self):
        if IS_OLD:
            from sglang.srt.models.qwen3_moe import Qwen3MoeDecoderLayer

            experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
            config = transformers.Qwen3MoeConfig(**{**CONFIG.to_diff_dict(), **experts})
            self.layers = [Qwen3MoeDecoderLayer(config, index) for index in range(3)]
        else:
            from sglang.srt.models.llama import LlamaModel

            self.layers = list(LlamaModel(CONFIG).layers)
        for layer in self.layers:
            layer.self_attn = Partial(reduce_results=False)
            layer.mlp = Partial(reduce_results=IS_OLD)

    def run(self, embeddings, layers=3, read_between=False):
        """A list that ends with the hidden state that the next pipeline stage is sent.

        With `read_between`, what a draft model reads between the layers comes first.
        """
        return self.forward(embeddings, batch_of(len(embeddings)), layers, read_between)

    def forward(self, embeddings, batch, layers=3, read_between=False):
        run = _run_old_layers if IS_OLD else _run_layers
        seen = run(self.layers[:layers], embeddings, batch, read_between)
        return seen if read_between else seen[-1:]


def _run_old_layers(layers, hidden, batch, read_between):
    seen, residual = [], None
    for layer in layers:
        hidden, residual = layer(None, hidden, batch, residual)
        seen.append(hidden + residual)
    return seen


def _run_layers(layers, hidden, batch, read_between):
    from sglang.srt.layers.layer_boundary.residual import batch as stream
    from sglang.srt.models.llama import AuxHiddenStateList

    seen = AuxHiddenStateList()
    stream.start(batch)
    for index, layer in enumerate(layers):
        reader = seen.capture if read_between and index > 0 else None
        hidden = layer(None, hidden, batch, capture_output=reader)
    sent = stream.to_pp(hidden, batch)
    return [*seen, sent["hidden_states"] + sent["residual"]]
