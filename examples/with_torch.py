"""Put our ops into a transformers Llama, compile it whole, and take them out again."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cuda_kernels.torch as ckt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(device)

    with torch.no_grad():
        before = model(ids).logits
        with ckt.inject(model) as injection:
            compiled = torch.compile(model, fullgraph=True, backend=options.backend)
            logits = compiled(ids, use_cache=False).logits
        undone = torch.equal(model(ids).logits, before)
    print(f"{len(injection.modules)} modules ran on our ops, on {device}.")
    print(f"The next word is{tokenizer.decode(logits[0, -1].argmax())}.")
    print(f"The logits moved by {(logits - before).abs().max():.1e} at most. Undone: {undone}.")


if __name__ == "__main__":
    main()
