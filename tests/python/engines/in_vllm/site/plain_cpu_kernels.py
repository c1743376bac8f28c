"""Plain PyTorch for the compiled CPU kernels of vLLM, which its wheel on PyPI lacks.

They serve greedy decoding without speculation. `slots` gives each request of the batch its row in
the tables of requests, and `starts` gives the place of its first token in the batch.
"""

import torch


def requests_of(slots, starts):
    bounds = starts.tolist()
    for index, slot in enumerate(slots.tolist()):
        yield index, slot, slice(bounds[index], bounds[index + 1])


def gather_block_table_cpu(table, gathered, slots, *_):
    torch.index_select(table, 0, slots.long(), out=gathered[: len(slots)])


def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block_size, enabled, pad):
    mapping.fill_(pad)
    for _, slot, tokens in requests_of(slots, starts):
        if enabled and slot >= 0:
            blocks = table[slot, positions[tokens] // block_size].long()
            mapping[tokens] = blocks * block_size + positions[tokens] % block_size


def prepare_prefill_inputs_cpu(ids, _drafted, slots, starts, history, prompt_lengths, computed):
    for _, slot, tokens in requests_of(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            ids[tokens] = history[slot, computed[slot] :][: len(ids[tokens])]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for index, slot, tokens in requests_of(slots, starts):
        lengths[index] = computed[slot] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(computed[slot], lengths[index])


def combine_sampled_and_draft_tokens_cpu(ids, slots, sampled, starts, lengths, prompt_lengths, *_):
    last_tokens = starts[1 : len(slots) + 1].long() - 1
    is_decoding = lengths[: len(slots)] > prompt_lengths[slots]
    ids[last_tokens[is_decoding]] = sampled.flatten()[slots[is_decoding]].to(ids.dtype)
    return last_tokens


def post_update_cpu(
    slots, computed, last, _bins, sampled, counts, _rejected, starts, history, total
):
    if starts is None:  # An earlier stage has counted its computed tokens already.
        starts = torch.zeros(len(slots) + 1, dtype=torch.int32)
    for index, slot, tokens in requests_of(slots, starts):
        if slot < 0:
            continue
        computed[slot] += tokens.stop - tokens.start
        if counts[index] > 0:
            last[slot] = history[slot, total[slot]] = sampled[index, 0]
            total[slot] += 1


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, mapping, *_):
    (tokens,) = torch.where(mapping >= 0)
    block_size = key_cache.shape[2]
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache[mapping[tokens] // block_size, :, mapping[tokens] % block_size] = new[tokens]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, **more):
    block_size = key_cache.shape[2]
    for index, _, tokens in requests_of(torch.arange(len(query_start_loc) - 1), query_start_loc):
        past = torch.arange(seq_lens[index])
        where = more["block_table"][index, past // block_size], slice(None), past % block_size
        heads_first = (
            one.transpose(0, 1) for one in (query[tokens], key_cache[where], value_cache[where])
        )
        visible = past <= past[tokens.start - tokens.stop :, None]
        output[tokens] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def dynamic_per_token_scaled_fp8_quant(output, rows, scales, _limit):
    scales.copy_(rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(output.dtype).max)
    output.copy_(rows / scales)


OPERATORS = {
    **{name: value for name, value in dict(globals()).items() if name.endswith("_cpu")},
    "cpu_attn_reshape_and_cache": cpu_attn_reshape_and_cache,
    "dynamic_per_token_scaled_fp8_quant": dynamic_per_token_scaled_fp8_quant,
    "gumbel_sample_cpu": lambda logits, *_: logits.argmax(-1),
    "get_scheduler_metadata": lambda *_, **__: torch.empty(0),
    "init_cpu_memory_env": lambda nodes: None,
    "silu_and_mul": None,  # A layer looks it up, and then runs its plain form.
}
