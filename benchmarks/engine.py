"""What speculation and batching gain on a real chat model: `python -m benchmarks.engine MODEL`."""

import statistics
import time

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


def timed_reply(llm: nybble.LLM, question: str, tokens: int) -> tuple[float, list[int]]:
    """Tokens/s from the first token on, and the tokens."""
    times = []
    prompt = llm.template.encode([{"role": "user", "content": question}])
    sampling = nybble.Sampling(max_tokens=tokens, temperature=0)
    result = llm.submit(prompt, sampling, lambda _: times.append(time.perf_counter())).result()
    return (len(times) - 1) / (times[-1] - times[0]), result.tokens


def batch_speed(llm: nybble.LLM, count: int, tokens: int) -> float:
    """Tokens/s of a whole call, its short prompts included."""
    prompts = [f"Chapter {number}. Once" for number in range(count)]
    started = time.perf_counter()
    llm.generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True)
    return count * tokens / (time.perf_counter() - started)


def main(model: str, device: str = "auto", tokens: int = 160, rounds: int = 3, only: str = "") -> None:
    """Time speculation and a batch of 16 against plain generation, taking turns. `only` picks rows by name."""
    plain, guessing = (nybble.load(model, device, 1024, speculate=speculate) for speculate in (False, True))
    print(plain.backend.describe())
    print("\n| test | plain, tokens/s | with it | ratio | same tokens |\n|---|--:|--:|--:|---|")

    def report(name: str, pairs: list[tuple[float, float]], same: str = "") -> None:
        before, after = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {before:,.1f} | {after:,.1f} | {after / before:.2f} | {same} |", flush=True)

    for name, question in PROMPTS.items():
        if only in name:
            for llm in (plain, guessing):
                timed_reply(llm, question, 32)
            runs = [[timed_reply(llm, question, tokens) for llm in (plain, guessing)] for _ in range(rounds)]
            same = all(first[1] == second[1] for first, second in runs)
            report(name, [(first[0], second[0]) for first, second in runs], "yes" if same else "no")
    if only in "batch of 16":
        for count in (1, 16):
            batch_speed(plain, count, 4)
        report("batch of 16", [(batch_speed(plain, 1, 64), batch_speed(plain, 16, 64)) for _ in range(rounds)])


if __name__ == "__main__":
    typer.run(main)
