"""Batching, the prefix cache, speculation and sampling. None of the first three changes a reply."""

import json
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import flambeau
import numpy as np
import pytest
import torch
from support.language import END, greedy, random_ids, save_tiny

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # Layers, keys and values, heads, tokens, width, float32.
EXACT = {"stop_tokens": [], "logprobs": 2}  # Equal replies then have logits of equal bits.


def with_pages(tiny, pages):
    return flambeau.llm.load(tiny.file, threads=2, cache_bytes=pages * PAGE_BYTES)


def is_idle(llm):
    now = llm.statistics()
    return (
        now["running"]
        == now["waiting"]
        == now["pages"] - now["free_pages"] - now["prefix_pages"]
        == 0
    )


def test_a_prompt_gives_the_same_tokens_alone_and_in_any_batch(tiny):
    llm, prompts = tiny.llm, random_ids(1, 40, 7, 19, 3)
    alone = [llm.generate(prompt, 12) for prompt in prompts]
    assert alone == [greedy(tiny.model, prompt, 12, eos_token_id=END) for prompt in prompts]
    assert llm.generate(prompts, 12) == alone
    assert llm.generate(prompts, 12, max_batch=2, prefill_chunk=5) == alone
    stop = alone[1][4]
    assert llm.generate(prompts[1], 12, stop_tokens=[stop]) == alone[1][: alone[1].index(stop) + 1]
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "seed": 3}
    sampled = llm.generate(prompts, 12, **options)
    assert sampled[2] == list(llm.stream(prompts[2], 12, **options)) != alone[2]
    assert llm.generate(prompts[0], 0) == llm.generate([]) == []


def test_logits_keep_their_bits_after_a_fork_or_a_rollback(tiny):
    llm, ids = tiny.llm, list(range(1, 30))
    cache = llm.new_cache(8)
    plain, other = cache.add(), cache.add()
    expected = llm.forward(cache, {plain: ids})[0]
    llm.forward(cache, {other: [*ids[:20], 7, 7, 7]})
    cache.roll_back(other, 3)
    both = llm.forward(cache, {cache.fork(other): ids[20:], other: ids[20:]})
    assert both.tolist() == [expected.tolist()] * 2


def test_a_later_turn_reuses_the_prompt_and_the_reply_before_it(tiny):
    llm, (first, more) = with_pages(tiny, 50), random_ids(50, 9)
    second = first + llm.generate(first, 20, stop_tokens=[]) + more
    assert llm.generate(second, 9, **EXACT) == with_pages(tiny, 50).generate(second, 9, **EXACT)
    assert llm.statistics()["reused_tokens"] == 64


def test_prompts_that_come_together_compute_what_they_share_once(tiny):
    llm, (shared,) = with_pages(tiny, 50), random_ids(100)
    replies = llm.generate(shared, 5, n=4, temperature=1, seed=1, prefill_chunk=40)
    assert llm.statistics()["reused_tokens"] == 3 * 96
    assert len(set(map(tuple, replies))) == 4
    assert replies[0] == llm.generate(shared, 5, temperature=1, seed=1)


def test_the_least_recently_used_prefix_is_evicted_from_its_end(tiny):
    llm, (a, b, c) = with_pages(tiny, 9), random_ids(49, 49, 65)

    def reused(prompt):
        before = llm.statistics()["reused_tokens"]
        llm.generate(prompt, 1)
        return llm.statistics()["reused_tokens"] - before

    assert [reused(prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 48, 0, 48, 16]


def test_a_full_cache_makes_requests_wait_and_loses_none(tiny):
    llm, prompts = with_pages(tiny, 8), random_ids(30, 17, 5, 60, 33)
    assert llm.generate(prompts, 60, **EXACT) == tiny.llm.generate(prompts, 60, **EXACT)
    assert llm.statistics()["preemptions"] > 0
    assert len(llm.generate(prompts[3], 69, stop_tokens=[])) == 69
    with pytest.raises(flambeau.InputError, match=r"can never fit: it needs 9 pages .* has 8"):
        llm.stream(prompts, 70)
    assert is_idle(llm)
    with pytest.raises(flambeau.InputError, match="too small: one page takes 8192"):
        flambeau.llm.load(tiny.file, cache_bytes=100)


def test_sliding_layers_beside_full_ones_free_their_pages(tmp_path):
    kinds = [*["sliding_attention"] * 5, "full_attention"]
    sizes = {"num_hidden_layers": 6, "max_position_embeddings": 9000, "sliding_window": 512}
    save_tiny(tmp_path, "gemma3_text", layer_types=kinds, **sizes)
    llm, (prompt,) = flambeau.llm.compile(tmp_path, threads=2), random_ids(8000)
    reply = llm.generate(prompt, 20)
    now = llm.statistics()
    assert now["pages"] - now["free_pages"] < 8000 / 16 / 3
    later = [*prompt, *reply, 3, 4]
    reused = llm.generate(later, 5, **EXACT)
    assert llm.statistics()["reused_tokens"] == 8016
    assert reused == llm.generate(later, 5, cache_salt="another", **EXACT)


@pytest.mark.parametrize("pages", [14, 60])
def test_groups_of_layers_give_one_reply_whatever_is_shared_or_evicted(tmp_path, pages):
    kinds = ["sliding_attention", "full_attention"]
    model = save_tiny(tmp_path, "gemma3_text", layer_types=kinds, sliding_window=20)
    llm = flambeau.llm.compile(tmp_path, threads=2, cache_bytes=pages * PAGE_BYTES)
    chooser, (text,) = random.Random(pages), random_ids(150)
    for _ in range(4):
        prompts = [[*text[: chooser.randrange(1, 150)], chooser.randrange(256)] for _ in range(4)]
        replies = llm.generate(prompts, 20, prefill_chunk=chooser.choice([7, 512]))
        assert replies == [greedy(model, prompt, 20) for prompt in prompts]
    assert llm.statistics()["reused_tokens"] > 0
    assert is_idle(llm)


def test_a_window_bounds_a_replys_pages_and_the_next_turn_goes_on_from_them(tmp_path):
    model = save_tiny(tmp_path, "mistral", sliding_window=40)
    llm, (prompt,) = flambeau.llm.compile(tmp_path, threads=2), random_ids(70)
    reply = llm.generate(prompt, 500)
    assert reply[:60] == greedy(model, prompt, 60)
    assert llm.statistics()["prefix_pages"] == 5 + 3

    # It has room for the window, and not for a whole chunk beside that.
    small = flambeau.llm.compile(tmp_path, threads=2, cache_bytes=6 * PAGE_BYTES)
    for length, reused in (500, 560), (300, 80), (-20, 368):
        later, before = [*prompt, *reply[:length], 3, 4], llm.statistics()["reused_tokens"]
        assert llm.generate(later, 30, **EXACT) == small.generate(later, 30, **EXACT)
        assert llm.statistics()["reused_tokens"] - before == reused
    prompts = random_ids(3, 200, 50)
    assert small.generate(prompts, 99) == llm.generate(prompts, 99)
    assert is_idle(llm)
    assert is_idle(small)


@pytest.mark.parametrize("temperature", [0, 0.4])
def test_speculation_changes_no_token(tiny, temperature):
    llm = with_pages(tiny, 50)
    options = {"temperature": temperature, "seed": 2, "logit_bias": {8: 30, 9: 30}, **EXACT}
    options["frequency_penalty"] = 0.1
    plain = llm.generate([8, 9, 3], 200, speculate=False, **options)
    assert llm.statistics()["drafted_tokens"] == 0
    assert llm.generate([8, 9, 3], 200, **options) == plain
    counts = llm.statistics()
    assert 20 < counts["accepted_tokens"] < counts["drafted_tokens"]
    assert counts["steps"] == 400 - counts["accepted_tokens"]


def test_threads_share_one_batch_and_some_leave_early(tiny):
    llm, (ids,) = with_pages(tiny, 24), random_ids(90)
    prompts = [ids[:length] for length in range(1, 90, 8)]
    expected = tiny.llm.generate(prompts, 30, stop_tokens=[])

    def call(seed):
        draw = random.Random(seed)
        which, wanted = draw.randrange(len(prompts)), draw.choice([0, 3, 30, 30])
        stream = llm.stream(prompts[which], 30, stop_tokens=[], prefill_chunk=draw.choice([7, 512]))
        return [next(stream) for _ in range(wanted)] == expected[which][:wanted]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(200)))
    assert is_idle(llm)


def test_one_step_serves_every_open_stream(tiny):
    llm = with_pages(tiny, 50)
    streams = [
        llm.stream(prompt, 20, stop_tokens=[], speculate=False) for prompt in random_ids(4, 5, 6)
    ]
    assert [len(list(stream)) for stream in streams] == [20] * 3
    assert llm.statistics()["steps"] == 20


def test_a_pickle_and_a_forked_child_generate_too(tiny):
    expected = tiny.llm.generate("hi", 9)
    assert pickle.loads(pickle.dumps(tiny.llm)).generate("hi", 9) == expected
    if (child := os.fork()) == 0:
        os._exit(0 if tiny.llm.generate("hi", 9) == expected else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_process_has_a_cache_of_the_same_size(tiny, monkeypatch):
    llm = flambeau.llm.load(tiny.file, threads=2, cache_bytes=2.5e6)
    fresh = llm.statistics()
    llm.generate("hi", 2)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert llm.statistics() == fresh
    assert pickle.loads(pickle.dumps(llm)).statistics() == fresh


def test_penalties_and_logprobs_are_as_their_definitions_say(tiny):
    (prompt,) = random_ids(30)
    theirs = greedy(tiny.model, prompt, 30, repetition_penalty=1.7)
    assert tiny.llm.generate(prompt, 30, repetition_penalty=1.7, stop_tokens=[]) == theirs

    options = {"presence_penalty": -2, "frequency_penalty": 0.7, "logit_bias": {5: 4.0, 6: -np.inf}}
    reply = tiny.llm.generate(prompt, 30, **options, **EXACT)
    logits = tiny.model(torch.tensor([prompt + reply.tokens])).logits[0, 29:-1].detach()
    counts = torch.zeros(257)
    for row, (token, logprob, likeliest) in zip(logits, reply.logprobs, strict=True):
        values, ids = row.log_softmax(-1).topk(2)
        assert logprob == pytest.approx(row.log_softmax(-1)[token].item(), abs=1e-4)
        assert dict(likeliest) == pytest.approx(
            dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4
        )
        row[5:7] += torch.tensor([4, -torch.inf])
        assert token == (row + 2 * (counts > 0) - 0.7 * counts).argmax()
        counts[token] += 1
    assert reply.finish_reason == "length"


def test_a_stop_string_ends_a_reply_and_is_left_out(tiny):
    letters = {"logit_bias": dict.fromkeys(tiny.llm.encode("abc"), 50), "temperature": 9, "seed": 0}
    whole = tiny.llm.generate("x", 40, **letters)
    stop = whole[20:24]
    expected = whole[: whole.index(stop)]
    assert tiny.llm.generate("x", 40, stop=stop, **letters) == expected
    assert "".join(tiny.llm.stream("x", 40, stop=["never", stop], **letters)) == expected
    assert tiny.llm.generate("x", 40, stop=whole[-2:] + "!", **letters) == whole
    assert is_idle(tiny.llm)


def test_a_reply_is_held_to_a_json_schema(tiny):
    fields = {"on": {"type": "boolean"}, "size": {"enum": ["small", "große"]}}
    schema = {
        "properties": fields,
        "required": list(fields),
        "type": "object",
        "additionalProperties": False,
    }
    replies = tiny.llm.generate(
        "x", 99, json_schema=schema, n=12, temperature=5, seed=0, stop_tokens=[]
    )
    values = {tuple(json.loads(reply).values()) for reply in replies}
    assert len(values) > 2
    assert values <= {(a, b) for a in (True, False) for b in ("small", "große")}


def test_a_request_that_fails_ends_no_other(tiny):
    other = tiny.llm.stream([4], 9, stop_tokens=[])
    with pytest.raises(flambeau.InputError, match="leave no token"):
        tiny.llm.generate([4], logit_bias=dict.fromkeys(range(257), -np.inf))
    assert list(other) == greedy(tiny.model, [4], 9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", float("nan")),
        ("temperature", "0.7"),
        ("temprature", 1),
        ("top_k", 0),
        ("top_k", 2.5),
        ("top_p", 1.5),
        ("min_p", -0.1),
        ("seed", -1),
        ("repetition_penalty", 0),
        ("presence_penalty", float("inf")),
        ("logit_bias", {257: 1}),
        ("logit_bias", {"5": 1}),
        ("logprobs", -1),
        ("stop_tokens", ["."]),
        ("stop_tokens", "5"),
        ("stop", [""]),
        ("stop", [3]),
        ("n", 0),
        ("max_new_tokens", -1),
        ("max_new_tokens", 10**30),
        ("max_batch", 0),
        ("tools", [print]),
    ],
)
def test_a_bad_option_is_an_input_error_that_names_it(tiny, name, value):
    with pytest.raises(flambeau.InputError, match=name):
        tiny.llm.stream([{"role": "user", "content": "hi"}], **{name: value})


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "at least one token"),
        ([257], "from 0 to 256"),
        (None, "expected a prompt"),
        ("\ud800", "Unicode"),
    ],
)
def test_a_bad_prompt_is_an_input_error(tiny, prompt, message):
    with pytest.raises(flambeau.InputError, match=message):
        tiny.llm.generate(prompt)


def test_a_prompts_logprobs_are_transformers_in_any_batch_and_after_preemption(tiny):
    prompts, options = random_ids(300, 1, 150, 17), {"logprobs": 2, "prompt_logprobs": True}
    tiny.llm.generate(prompts, 1)  # A cached prefix has no logits.
    replies = tiny.llm.generate(prompts, 30, stop_tokens=[], **options)
    for ids, reply in zip(prompts, replies, strict=True):
        expected = (
            tiny.model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        )
        assert [x.token for x in reply.prompt_logprobs] == ids[1:]
        ours = torch.tensor([x.logprob for x in reply.prompt_logprobs])
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)
        alone = tiny.llm.generate(ids, 0, prefill_chunk=7, **options)
        assert (alone.tokens, alone.prompt_logprobs) == ([], reply.prompt_logprobs)
    small = with_pages(tiny, 31)
    assert small.generate(prompts, 30, stop_tokens=[], **options) == replies
    assert small.statistics()["preemptions"] > 0
