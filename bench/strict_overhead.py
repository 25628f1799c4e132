"""What strict mode adds to generation in examples/engine.py: python -m bench.strict_overhead"""

import argparse
import statistics
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM

from examples.engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pages", type=int, default=512)
    parser.add_argument("--requests", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    engines = [Engine(model, pages=args.pages, strict=strict) for strict in (False, True)]
    torch.manual_seed(0)
    ratios = []
    for turn in range(args.rounds + 1):
        prompts = torch.randint(model.config.vocab_size, (args.requests, 64)).tolist()
        requests = [[e.submit(i, p, 32) for i, p in enumerate(prompts)] for e in engines]
        seconds = [0.0, 0.0]
        while engines[0].waiting or engines[0].running:
            # Step by step in turn, so that the machine's noise falls on both.
            for which in (0, 1) if turn % 2 else (1, 0):
                began = perf_counter()
                engines[which].step()
                if args.device != "cpu":
                    torch.cuda.synchronize()
                seconds[which] += perf_counter() - began
        plain, strict = ([request.output for request in side] for side in requests)
        assert plain == strict
        if turn:  # the first only warms up
            ratios.append(seconds[1] / seconds[0])
            print(f"default {seconds[0]:.2f} s, strict {seconds[1]:.2f} s")
    print(
        f"strict mode adds {statistics.median(ratios) - 1:.1%} "
        f"({min(ratios) - 1:.1%} to {max(ratios) - 1:.1%} over {args.rounds} rounds)"
    )


if __name__ == "__main__":
    main()
