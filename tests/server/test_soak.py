"""Many clients on a small cache. NYBBLE_SOAK_ROUNDS=10 also checks that memory stays flat."""

import gc
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import nybble
from tests.support.server import is_idle, serving, wait_until

REQUESTS, CLIENTS = 200, 32


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_mixed_requests_under_preemption(model):
    rounds, chance = int(os.environ.get("NYBBLE_SOAK_ROUNDS", 1)), random.Random(0)
    shared = "the same start " * 3
    texts = [shared * (index % 2) + chance.randbytes(chance.randint(1, 20)).hex() for index in range(20)]
    with nybble.load(model, context=192, cache_tokens=512, deterministic=True) as llm, serving(llm) as served:
        llm.warm_up(math.inf)
        cases = []
        for text in texts:
            messages, length = [{"role": "user", "content": text}], chance.randint(4, 60)
            cases.append((messages, length, llm.chat(messages, max_tokens=length, temperature=0)))

        def ask(index):
            messages, length, solo = cases[index % len(cases)]
            if index % 3 == 0:
                body = {"messages": messages, "ignore_eos": True, "stream": True, "n": 1 + index % 2}
                with served.send("/v1/chat/completions", body) as connection:
                    response = connection.getresponse()
                    assert response.status == 200
                    for _ in range(index % 7):
                        assert b'"error"' not in response.readline()
            elif index % 7 < 2:
                assert served.complete(solo.prompt_tokens, max_tokens=length).choices[0].text == solo.text
            elif index % 7 < 4:
                assert served.chat(messages, max_tokens=length).choices[0].message.content == solo.text
            else:
                chunks = served.chat(messages, max_tokens=length, stream=True)
                assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == solo.text

        resident, on_card = [], []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for _ in range(rounds):
                list(pool.map(ask, range(REQUESTS)))
                wait_until(lambda: is_idle(llm))
                gc.collect()
                resident.append(psutil.Process().memory_info().rss >> 20)
                on_card.append(torch.cuda.memory_reserved() >> 20)
        print(f"MiB after each round: {resident} resident, {on_card} on a card; {llm.stats()}")
        assert llm.stats().preemptions > 0
        assert all(sizes[-1] - sizes[rounds // 2] <= 8 for sizes in (resident, on_card))
