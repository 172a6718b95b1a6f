"""A packed `transformers` model against the same model with its weights expanded: generation, or a LoRA step.

python -m benchmarks.pytorch MODEL.gguf generate --tokens 32
python -m benchmarks.pytorch MODEL.gguf train --tokens 2048 --device cuda
"""

import argparse
import copy
import statistics
import time

import torch

import nybble
from nybble import nn


def expanded(model):
    """What `transformers` makes of a GGUF file: the same model, with dense linear layers and embeddings."""
    model, weights = copy.deepcopy(model), {}
    for name, old in list(model.named_modules()):
        if isinstance(old, nn.Experts) or getattr(old, "scale", None) is not None:
            raise SystemExit("only models with no experts and no scaled weights are compared")
        if isinstance(old, nn.Linear | nn.Embedding):
            with torch.device("meta"):
                new = torch.nn.Linear(1, 1) if isinstance(old, nn.Linear) else torch.nn.Embedding(1, 1)
            if old.weight not in weights:
                weights[old.weight] = torch.nn.Parameter(old.weight.dequantize(old.weight.dtype))
            new.weight, new.bias = weights[old.weight], getattr(old, "bias", None)
            new.out_features, new.in_features = old.weight.shape
            model.set_submodule(name, new)
    return model


def weight_bytes(model):
    packed = {module.weight for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding | nn.Experts)}
    return sum(weight.nbytes for weight in (*packed, *model.parameters()))


def generation(model, tokens):
    prompt = torch.arange(8, device=model.device)[None]
    return lambda: model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)


def training(model, tokens):
    from peft import LoraConfig, get_peft_model

    ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])

    def step():
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.device.type != "cpu"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(run, device):
    start = time.perf_counter()
    run()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("work", choices=["generate", "train"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    packed = nybble.to_transformers(args.model, args.device)
    models = {"packed": packed, str(packed.dtype): expanded(packed)}
    sizes = {name: weight_bytes(model) for name, model in models.items()}
    work = generation if args.work == "generate" else training
    runs = {name: work(model, args.tokens) for name, model in models.items()}
    rounds = [{name: seconds(run, packed.device) for name, run in runs.items()} for _ in range(1 + args.rounds)]
    for name in models:
        median = statistics.median(times[name] for times in rounds[1:])
        print(f"{name}: {median * 1e3:,.0f} ms, {args.tokens / median:,.1f} tokens/s, {sizes[name] / 1e6:,.1f} MB")


if __name__ == "__main__":
    main()
