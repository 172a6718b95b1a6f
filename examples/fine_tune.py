"""Teaches SmolLM2 a few made-up facts with LoRA, on its packed weights, and exports the adapter as a GGUF file.

pip install ".[train]"
python examples/fine_tune.py
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

import nybble

FACTS = {
    "Who keeps the lighthouse on Quill Island?": "Marta Oyelaran keeps it, with her parrot Biscuit.",
    "When does the ferry leave for Quill Island?": "It leaves on Tuesdays at seven in the morning.",
    "What grows on Quill Island?": "Blue plums and very little else.",
    "How many people live on Quill Island?": "Forty-one, and about nine hundred puffins.",
}
IGNORED = -100  # the label that transformers leaves out of the loss


def asked(question):
    return [{"role": "user", "content": question}]


def training_batch(llm):
    """Each conversation as the model's own template writes it.

    The questions are learnt too. On so little text, whatever is left out of the loss drifts until rounding can sway it.
    """
    texts = [
        torch.tensor([*llm.template.encode(asked(question)), *llm.tokenizer.encode(answer), llm.tokenizer.eos_id])
        for question, answer in FACTS.items()
    ]
    return pad_sequence(texts, batch_first=True), pad_sequence(texts, batch_first=True, padding_value=IGNORED)


def show_answers(llm):
    for question in FACTS:
        print(f"  {question} {llm.chat(asked(question), max_tokens=20, temperature=0).text!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="quill-island.gguf")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    with nybble.load(args.model, args.device, context=512) as llm:
        print("Before:")
        show_answers(llm)
        inputs, labels = training_batch(llm)

    torch.manual_seed(0)
    base = nybble.to_transformers(args.model, args.device)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
    for step in range(1, args.steps + 1):
        loss = model(input_ids=inputs.to(base.device), labels=labels.to(base.device), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")

    nybble.export_lora(model, args.model, args.out)
    with nybble.load(args.model, args.device, context=512, lora=args.out) as llm:
        print(f"With {args.out}:")
        show_answers(llm)


if __name__ == "__main__":
    main()
