"""Real processes over Gloo."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch

import nybble
from nybble.devices import group
from tests.support.engine import random_tokens
from tests.support.kernels import needs_card
from tests.support.models import assert_match, tiny_model

TOKENS = random_tokens(150)
EXACT = {"kv_type": "f32", "precision": "f32"}
FLAGS = ["--kv-type", "f32", "--precision", "f32", "--device", "cpu"]
GREEDY = {"max_tokens": 8, "temperature": 0}
NYBBLE = [sys.executable, "-m", "nybble"]
THREE_HEADS = {"attention.head_count_kv": 3}


def followers(process):
    return [child for child in process.children() if "nybble.devices.worker" in child.cmdline()]


def greedy_text(path):
    with nybble.load(path, "cpu", **EXACT) as llm:
        return llm.generate("Hello", **GREEDY).text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_card)])
def test_two_ranks_give_the_results_of_one_and_end_with_it(tmp_path, device):
    path = tiny_model(tmp_path / "m.gguf", "qwen35moe", settings={"expert_shared_feed_forward_length": 96})
    prompts = [TOKENS, TOKENS[:140], [5]]

    def results(llm):  # the second batch resumes from copies of recurrent states
        replies = [[reply.tokens for reply in llm.generate(prompts, ignore_eos=True, **GREEDY)] for _ in range(2)]
        return llm.logits(TOKENS), replies, llm.stats().cached_tokens

    with nybble.load(path, "cpu", **EXACT) as llm:
        logits, replies, _ = results(llm)
    threads = torch.get_num_threads()
    with nybble.load(path, device, tensor_parallel=2, **EXACT) as llm:
        (follower,), shared = followers(psutil.Process()), results(llm)
        assert llm.placement.endswith("2 ranks over Gloo")
    assert_match(shared[0], logits)
    assert shared[1] == replies and shared[2] > 0
    assert not follower.is_running() and torch.get_num_threads() == threads


def test_every_rank_copies_the_start_of_a_page(tmp_path):
    path, prompts = tiny_model(tmp_path / "m.gguf"), [TOKENS[:100], [*TOKENS[:90], 5, 6]]
    with nybble.load(path, "reference", reuse_prefixes=False, **EXACT) as llm:
        expected = llm.score(prompts[1], [TOKENS[:8]])
    with nybble.load(path, "reference", tensor_parallel=2, **EXACT) as llm:
        llm.generate(prompts[0], max_tokens=1)
        assert llm.generate(prompts[1], max_tokens=1).cached_tokens == 90
        assert llm.score(prompts[1], [TOKENS[:8]]) == pytest.approx(expected, rel=1e-4)


def test_a_silent_rank_fails_the_requests(tmp_path, monkeypatch):
    losses = []
    with nybble.load(tiny_model(tmp_path / "m.gguf"), "reference", tensor_parallel=2, on_loss=losses.append) as llm:
        (follower,) = followers(psutil.Process())
        monkeypatch.setattr(group, "SILENCE", timedelta(seconds=1))
        time.sleep(0.6)  # for the pulse that is under way
        follower.suspend()
        for _ in range(2):
            with pytest.raises(nybble.ResourceError, match="rank 1 has died, or cannot be reached"):
                llm.generate("Hello", **GREEDY)
    assert len(losses) == 1 and not follower.is_running()


@pytest.mark.parametrize(("architecture", "victim"), [("llama", 1), ("granitemoe", 0)])
def test_a_server_answers_from_loopback_and_exits_when_a_rank_dies(tmp_path, architecture, victim):
    openai = pytest.importorskip("openai")
    path = tiny_model(tmp_path / "m.gguf", architecture, settings=THREE_HEADS)
    command = [*NYBBLE, "serve", path, "--port", "0", "--tensor-parallel", "2", *FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                answer = client.completions.create(model="m", prompt="Hello", **GREEDY)
            assert answer.choices[0].text == greedy_text(path)

            ranks = [leader := psutil.Process(server.pid), *followers(leader)]
            assert {link.laddr.ip for rank in ranks for link in rank.net_connections()} == {"127.0.0.1"}
            ranks[victim].kill()
            last_words = server.communicate(timeout=30)[1]  # both hold the pipe, so both have ended
            assert last_words.splitlines() == [f"nybble: rank {victim} has died, or cannot be reached"]
            assert server.returncode == (1 if victim else -signal.SIGKILL)
        finally:
            server.kill()


def test_run_under_torchrun_as_on_two_machines(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", "qwen3moe", settings=THREE_HEADS)
    listener = socket.create_server(("127.0.0.1", 0))  # the store that torchrun would keep
    store = torch.distributed.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    machine = {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    machine |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    machine |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    command = [*NYBBLE, "run", path, "--raw", "-p", "Hello", "-n", "8", "--temp", "0", *FLAGS]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | machine | {"RANK": r}) for r in "01"]
    assert [rank.communicate(timeout=120)[0].decode() for rank in ranks] == [greedy_text(path) + "\n", ""]
    assert [rank.returncode for rank in ranks] == [0, 0]
