"""What speculation and batching gain on a real chat model: `python -m benchmarks.engine MODEL`."""

import statistics
import time
from collections.abc import Sequence
from itertools import pairwise

import typer

import nybble

CODE = """\
def summarise_orders(orders, tax_rate):
    total = 0.0
    by_customer = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = sum(item.price * item.quantity for item in order.items)
        if order.coupon is not None:
            price = max(price - order.coupon.amount, 0.0)
        by_customer[order.customer] = by_customer.get(order.customer, 0.0) + price
        total += price
    best_customer = max(by_customer, key=by_customer.get, default=None)
    return {"net": total, "gross": total * (1 + tax_rate), "best_customer": best_customer}
"""
PROMPTS = {
    "speculation, copy and edit": f"Rename `total` to `revenue` in this code. Print all of it.\n\n```python\n{CODE}```",
    "speculation, free text": "Write a story about a lighthouse keeper.",
}


def timed_reply(llm: nybble.LLM, question: str, tokens: int) -> tuple[list[float], list[int]]:
    """The seconds from each token to the next, and the tokens."""
    times = []
    prompt = llm.template.encode([{"role": "user", "content": question}])
    sampling = nybble.Sampling(max_tokens=tokens, temperature=0)
    result = llm.submit(prompt, sampling, lambda _: times.append(time.perf_counter())).result()
    return [after - before for before, after in pairwise(times)], result.tokens


def reply_speed(replies: Sequence[tuple[list[float], list[int]]]) -> float:
    """Every round runs the same steps, so each token counts with its median time, which drops the machine's hiccups."""
    gaps = [statistics.median(rounds) for rounds in zip(*(gaps for gaps, _ in replies), strict=False)]
    return len(gaps) / sum(gaps)


def batch_speed(llm: nybble.LLM, count: int, tokens: int) -> float:
    """Tokens/s of a whole call, its short prompts included."""
    prompts = [f"Chapter {number}. Once" for number in range(count)]
    started = time.perf_counter()
    llm.generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True)
    return count * tokens / (time.perf_counter() - started)


def main(model: str, device: str = "auto", tokens: int = 160, rounds: int = 5, only: str = "") -> None:
    """Time speculation and a batch of 16 against plain generation, taking turns. `only` picks rows by name."""
    plain, guessing = (nybble.load(model, device, 1024, speculate=speculate) for speculate in (False, True))
    print(plain.backend.describe())
    print("\n| test | plain, tokens/s | with it | ratio | same tokens |\n|---|--:|--:|--:|---|")

    def report(name: str, before: float, after: float, same: str = "") -> None:
        print(f"| {name} | {before:,.1f} | {after:,.1f} | {after / before:.3f} | {same} |", flush=True)

    for name, question in PROMPTS.items():
        if only in name:
            runs = [[timed_reply(llm, question, tokens) for llm in (plain, guessing)] for _ in range(1 + rounds)][1:]
            same = all(first[1] == second[1] for first, second in runs)
            report(name, *map(reply_speed, zip(*runs, strict=True)), "yes" if same else "no")
    if only in "batch of 16":
        runs = [[batch_speed(plain, count, 64) for count in (1, 16)] for _ in range(1 + rounds)][1:]
        report("batch of 16", *map(statistics.median, zip(*runs, strict=True)))


if __name__ == "__main__":
    typer.run(main)
