"""Expert layers shaped like gpt-oss's (MXFP4 weights) and DeepSeek-V3's (block fp8), each as two grouped products.

    python examples/experts.py                                  # full size on the GPU, inside a captured graph
    python examples/experts.py --small --device emulator:sm90   # no GPU

Weights are random. The routing never leaves the device, so one graph serves any tokens: it is replayed on others than
it was captured with, and compared with a plain torch reference.
"""

import argparse
import sys

import torch
from torch import Tensor
from torch.nn import functional

import gemmforge
from gemmforge import Quantized, math

TOLERANCE = 0.01  # of the error's norm, relative to the reference's
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


class Experts:
    """What the two share: each token goes to `chosen` experts, whose results are weighted and added."""

    def __init__(self, width: int, experts: int, chosen: int, run_on: str | None) -> None:
        self.width, self.experts, self.chosen, self.run_on = width, experts, chosen, run_on
        self.router = torch.randn(experts, width) / width**0.5

    def __call__(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x)
        ids, order = ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(ids, torch.arange(self.experts), right=True, out_int32=True)
        hidden = self.up(x, offsets, gather=(order // self.chosen).int())
        out = x.new_empty(len(order), self.width)  # every row is written, so none needs clearing
        self.down(hidden, offsets, scatter=order.int(), row_scale=weights.flatten()[order], out=out)
        return out.view(len(x), self.chosen, self.width).sum(1)

    def reference(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x)
        result = torch.zeros(x.shape)
        for expert in ids.unique().tolist():
            tokens, places = torch.where(ids == expert)
            result[tokens] += weights[tokens, places, None] * self.one_expert(x[tokens].float(), expert)
        return result


def swiglu(gate, up):
    """gpt-oss's. The kernel records it, and the reference calls it on tensors."""
    gate = math.minimum(gate, 7.0)
    return gate * math.sigmoid(1.702 * gate) * (math.clip(up, -7.0, 7.0) + 1)


class GptOss(Experts):
    FULL, SMALL = (2880, 2880, 32, 4), (96, 32, 4, 2)

    def __init__(self, width: int, inner: int, experts: int, chosen: int, run_on: str | None) -> None:
        super().__init__(width, experts, chosen, run_on)
        self.layers = []  # as the checkpoint has them: blocks, scales and bias
        for n, k in ((2 * inner, width), (width, inner)):
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(2, (experts, n, k // 32), dtype=torch.uint8) + 125 - k.bit_length() // 2
            self.layers.append((blocks, scales, torch.randn(experts, n, dtype=torch.bfloat16)))
        self.weights = [Quantized.from_gpt_oss(blocks, scales).T for blocks, scales, _ in self.layers]

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = (x.float() @ self.router.T).topk(self.chosen)
        return scores.softmax(-1), ids

    def up(self, x: Tensor, offsets: Tensor, **routes: Tensor) -> Tensor:
        fused = {"bias": self.layers[0][2], "gate": "interleaved", "epilogue": swiglu}
        return gemmforge.grouped_matmul(x, self.weights[0], offsets, device=self.run_on, **fused, **routes)

    def down(self, hidden: Tensor, offsets: Tensor, **routes: Tensor) -> None:
        gemmforge.grouped_matmul(hidden, self.weights[1], offsets, bias=self.layers[1][2], device=self.run_on, **routes)

    def one_expert(self, x: Tensor, expert: int) -> Tensor:
        def linear(x: Tensor, blocks: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
            codes = torch.stack([blocks[expert] & 15, blocks[expert] >> 4], -1).flatten(-2).long()
            values = torch.tensor([*E2M1, *(-each for each in E2M1)])[codes]
            return x @ (values * 2.0 ** (scales[expert, ..., None] - 127.0)).flatten(-2).T + bias[expert]

        both = linear(x, *self.layers[0])
        return linear(swiglu(both[:, ::2], both[:, 1::2]).bfloat16().float(), *self.layers[1])


class DeepSeekV3(Experts):
    """Weights have a scale for each 128 × 128, and activations for each 1 × 128. The first product computes those."""

    FULL, SMALL = (7168, 2048, 256, 8), (256, 128, 3, 2)

    def __init__(self, width: int, inner: int, experts: int, chosen: int, run_on: str | None) -> None:
        super().__init__(width, experts, chosen, run_on)
        self.weights = []
        for n, k in ((2 * inner, width), (width, inner)):
            codes = torch.empty(experts, n, k, dtype=torch.float8_e4m3fn)
            for each in codes:
                each.copy_(torch.randn(n, k) * 64)
            scales = (torch.rand(experts, n // 128, k // 128) + 0.5) / (64 * k**0.5)
            self.weights.append(Quantized("e4m3", codes, scales, block=(128, 128)))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = (x.float() @ self.router.T).sigmoid().topk(self.chosen)
        return 2.5 * scores / scores.sum(-1, keepdim=True), ids

    def up(self, x: Tensor, offsets: Tensor, **routes: Tensor) -> Quantized:
        codes = gemmforge.quantize(x, "e4m3", (1, 128), device=self.run_on)
        fused = {"gate": "halves", "activation": "silu", "out_dtype": "e4m3", "out_block": (1, 128)}
        return gemmforge.grouped_matmul(codes, self.weights[0].T, offsets, device=self.run_on, **fused, **routes)

    def down(self, hidden: Quantized, offsets: Tensor, **routes: Tensor) -> None:
        gemmforge.grouped_matmul(hidden, self.weights[1].T, offsets, device=self.run_on, **routes)

    def one_expert(self, x: Tensor, expert: int) -> Tensor:
        def linear(x: Tensor, weights: Quantized) -> Tensor:
            blocks = x.unflatten(1, (-1, 128))
            scales = blocks.abs().amax(-1, keepdim=True) / torch.tensor(448.0)  # a GPU would multiply by 1 / 448
            codes = blocks * (1 / scales)  # as `quantize` does: bf16 values often tie, and a division may tip them
            x = (codes.to(torch.float8_e4m3fn).float() * scales).flatten(1)
            spread = weights.scale[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)
            return x @ (weights.data[expert].float() * spread).T

        gate, up = linear(x, self.weights[0]).chunk(2, -1)
        return linear(functional.silu(gate) * up, self.weights[1])


def error(layer: Experts, tokens: int) -> float:
    x = torch.randn(tokens, layer.width, dtype=torch.bfloat16)
    result = layer(x)  # builds the kernels, and checks them on the chip
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = layer(x)
        x.copy_(torch.randn_like(x))
        graph.replay()
    expected = layer.reference(x)
    return ((result - expected).norm() / expected.norm()).item()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="an emulator, for tensors on the CPU; by default they are on the GPU")
    parser.add_argument("--small", action="store_true", help="a few narrow experts")
    parser.add_argument("--tokens", type=int, default=67)
    options, errors = parser.parse_args(arguments), []
    if not (options.device or torch.cuda.is_available()):
        parser.error("there is no GPU: try --small --device emulator:sm90")
    torch.manual_seed(0)
    with torch.device("cpu" if options.device else "cuda"):
        for model in (GptOss, DeepSeekV3):
            errors.append(error(model(*(model.SMALL if options.small else model.FULL), options.device), options.tokens))
            print(f"{model.__name__}: relative error {errors[-1]:.4f} on {options.device or 'the GPU, in a graph'}")
    return 0 if all(each < TOLERANCE for each in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
