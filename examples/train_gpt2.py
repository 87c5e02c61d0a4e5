"""Trains GPT-2 with its unpadded vocabulary of 50,257, with and without gemmforge, and compares loss and step time.

    python examples/train_gpt2.py

Weights are random and tokens synthetic, the same for every run. Each run has its own process, so that they compile
side by side; then they take turns on the GPU, a step at a time. The only line that gemmforge adds is `swap_linear`.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor, nn
from torch.nn import functional

import gemmforge.torch

HEAD_WIDTH = 64
WARM_UP = 2  # steps that compile and are not timed
TOLERANCE = 0.01  # of the loss, relative, at every step


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Loss(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.norm, self.logits = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(self.norm(x)).flatten(0, 1), targets.flatten())


class GPT2(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.loss = Loss(width, vocabulary)
        self.loss.logits.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text[:, :-1]) + self.positions.weight
        return self.loss(self.blocks(x), text[:, 1:].contiguous())


class Run:
    current: "Run"  # of this process

    def __init__(self, options: argparse.Namespace, mode: str, swapped: bool) -> None:
        self.device = "cpu" if options.emulator else "cuda"
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model = GPT2(options.layers, options.width, options.vocabulary, options.context)
        if swapped:
            gemmforge.torch.swap_linear(self.model, run_on=options.emulator and f"emulator:{options.emulator}")
        if mode == "compiled":  # the blocks share one compiled graph
            for part in (*self.model.blocks, self.model.loss):
                part.compile(fullgraph=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)
        shape = (WARM_UP + options.steps, options.batch, options.context + 1)
        zipf = options.vocabulary ** torch.rand(shape) - 1  # a few tokens are common, as in text
        self.batches = iter(zipf.long().to(self.device))
        Run.current = self


def step() -> tuple[float, float]:
    """The loss, and the milliseconds that the step took."""
    run, start = Run.current, time.perf_counter()
    with torch.autocast(run.device, torch.bfloat16):
        loss = run.model(next(run.batches))
    loss.backward()
    run.optimizer.step()
    run.optimizer.zero_grad()
    return loss.item(), (time.perf_counter() - start) * 1e3  # item() waits for all of the above


def train(options: argparse.Namespace) -> dict[tuple[str, bool], list[tuple[float, float]]]:
    spawn = multiprocessing.get_context("spawn")
    runs = [(mode, swapped) for mode in options.modes for swapped in (False, True)]
    pools = {run: ProcessPoolExecutor(1, spawn, Run, (options, *run)) for run in runs}
    warming = {run: [pool.submit(step) for _ in range(WARM_UP)] for run, pool in pools.items()}
    history = {run: [future.result() for future in futures] for run, futures in warming.items()}
    for _ in range(options.steps):
        for run, pool in pools.items():
            history[run].append(pool.submit(step).result())
    return history


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"steps": 20, "batch": 8, "context": 1024, "layers": 12, "width": 768, "vocabulary": 50257}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--emulator", metavar="ARCH", help="run on the CPU in this emulator; choose tiny sizes")
    parser.add_argument("--json", action="store_true", help="print JSON, with every step's loss")
    options = parser.parse_args()
    if min(getattr(options, name) for name in sizes) < 1 or options.width % HEAD_WIDTH:
        parser.error(f"sizes are at least 1, and the width is a multiple of {HEAD_WIDTH}")
    if not options.emulator and not torch.cuda.is_available():
        parser.error("torch finds no GPU; try --emulator sm90 with tiny sizes")

    history, results = train(options), {}
    for mode in options.modes:
        runs = {"torch": history[mode, False], "gemmforge": history[mode, True]}
        losses = {name: [loss for loss, _ in steps] for name, steps in runs.items()}
        times = {name: statistics.median(ms for _, ms in steps[WARM_UP:]) for name, steps in runs.items()}
        gap = (torch.tensor(losses["gemmforge"]) / torch.tensor(losses["torch"]) - 1).abs().max().item()
        results[mode] = {"milliseconds": times, "losses": losses, "largest_loss_gap": gap}
        if not options.json:
            for name, each in losses.items():
                print(f"{mode:9} {name:10} {times[name]:7.1f} ms a step   loss {each[0]:.4f} -> {each[-1]:.4f}")
            print(f"{mode:9} {times['torch'] / times['gemmforge']:.2f}x as fast; losses differ by {gap:.3%} at most\n")
    if options.json:
        print(json.dumps(results, indent=2))
    return 0 if all(each["largest_loss_gap"] <= TOLERANCE for each in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
