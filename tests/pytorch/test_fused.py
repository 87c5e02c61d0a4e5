"""Epilogues, triangles, lists, groups and scales on tensors: cached, differentiated and compiled."""

import attrs
import pytest

import gemmforge
from gemmforge import Quantized, math
from gemmforge.core.problem import Problem
from gemmforge.core.scaling import Output, Scaling
from gemmforge.core.types import F32
from gemmforge.device import MOVING
from gemmforge.runtime.parts import parts

torch = pytest.importorskip("torch")
functional = torch.nn.functional
matmul, grouped = gemmforge.matmul, gemmforge.grouped_matmul
pytestmark = [
    pytest.mark.usefixtures("interpreter", "chip"),
    pytest.mark.parametrize("chip", ["resident"], indirect=True),
]


def numbers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def swiglu(gate, up, shift):
    gate = math.minimum(gate, 7.5)
    return gate * math.sigmoid(1.702 * gate) * (math.clip(up, -7.5, 7.5) + shift)


def plain_swiglu(value, shift):
    gate, up = value[..., ::2].clamp(max=7.5), value[..., 1::2].clamp(-7.5, 7.5)
    return gate * torch.sigmoid(1.702 * gate) * (up + shift)


OFFSETS, GATHER, SCATTER = (
    torch.tensor([1, 1, 6, 2]),
    torch.tensor([2, -1, 0, 0, 1, 2, 3]),
    torch.tensor([6, 0, 9, 1, 2, 5, 3]),
)


def routed(a, experts, bias, c, x, factors):
    result = torch.zeros(7, 4)
    for row, group in ((0, 0), (1, 2), (3, 2), (4, 2), (5, 2)):
        value = 2 * (a[GATHER[row]] * (GATHER[row] >= 0)) @ experts[group] + bias[group] + c[SCATTER[row]]
        result[SCATTER[row]] = (value * x[row]) * factors[row]
    return result


# Shapes, our call, and the same in plain torch.
CASES = {
    **{
        name: (
            [(2, 3, 2), (2, 4), (4,), (3, 1)],
            lambda a, b, bias, c, name=name: matmul(a, b, alpha=0.5, bias=bias, c=c, beta=-1, activation=name),
            lambda a, b, bias, c, function=function: function(a @ b / 2 + bias - c),
        )
        for name, function in {
            "relu": functional.relu,
            "gelu": functional.gelu,
            "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        }.items()
    },
    "halves": (
        [(3, 2), (2, 2, 4), (4,)],
        lambda a, b, bias: matmul(a, b, bias=bias, gate="halves", activation="silu", clamp=(None, 2.5)),
        lambda a, b, bias: (functional.silu((x := a @ b + bias)[..., :2]) * x[..., 2:]).clamp(max=2.5),
    ),
    "function": (
        [(3, 2), (2, 4), (2,)],
        lambda a, b, x: matmul(a, b, gate="interleaved", epilogue=swiglu, inputs=[x]),
        lambda a, b, x: plain_swiglu(a @ b, x),
    ),
    "triangle": (
        [(3, 2), (2, 4), (3, 4)],
        lambda a, b, c: matmul(a, b, c=c, triangle="upper"),
        lambda a, b, c: (a @ b + c).triu(),
    ),
    "groups": (
        [(3, 2), (4, 2, 4), (4, 4), (7, 4), (7, 1), (7,)],
        lambda a, experts, bias, c, x, factors: grouped(
            *(a, experts, OFFSETS),
            gather=GATHER,
            scatter=SCATTER,
            row_scale=factors,
            bias=bias,
            c=c,
            alpha=2,
            epilogue=lambda value, x: value * x,
            inputs=[x],
        ),
        routed,
    ),
    "lists": (
        [(2, 3, 2), (2, 4)],
        lambda a, b: torch.stack(matmul(list(a), b, activation="relu")),
        lambda a, b: (a @ b).relu(),
    ),
}


def with_gradients(function, inputs):
    result = function(*inputs)
    first = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
    return result, first, torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


@pytest.mark.parametrize("case", CASES)
def test_fused_calls_and_their_derivatives(chip, case):
    shapes, ours, theirs = CASES[case]
    for _ in range(3):
        inputs, before = [numbers(*shape) for shape in shapes], len(chip.calls)
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))
        assert len(chip.calls) == before + 1
    leaves = [(each / 4).requires_grad_() for each in inputs]
    torch.testing.assert_close(with_gradients(ours, leaves), with_gradients(theirs, leaves), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", ["halves", "function", "groups"])
def test_compiled_whole(chip, case, request):
    if case != "function" and not request.config.getoption("gemmforge_full"):
        pytest.skip("needs the full run")
    shapes, ours, theirs = CASES[case]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    inputs = [numbers(*shape) / 4 for shape in shapes]
    torch.testing.assert_close(compiled(*inputs), theirs(*inputs))
    assert chip.built[-1].epilogue.steps
    if case == "groups":
        leaves = [each.requires_grad_() for each in inputs]
        torch.testing.assert_close(*(torch.autograd.grad(each(*leaves).sum(), leaves) for each in (compiled, theirs)))


def test_a_compiled_layer_of_quantized_experts_is_fused_for_all_sizes(chip):
    w = gemmforge.quantize(numbers(2, 6, 40), "mxfp4")

    def layer(x, offsets, amax, out):
        hidden = grouped(x, w.T, offsets, gate="halves", activation="relu", out_dtype="mxfp8", amax=amax)
        grouped(x, w.T, offsets, out=out)
        return hidden.data.view(torch.uint8), hidden.scale, amax, out

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for m in (5, 9):
        x, offsets = numbers(m, 40, dtype=torch.bfloat16), torch.tensor([2, 4], dtype=torch.int32)
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            results = [each(x, offsets, torch.ones(()), torch.ones(m, 6)) for each in (compiled, layer)]
        torch.testing.assert_close(*results)
    assert len(chip.calls) == 8


SLOPE = 1.0


def sloped(value):
    return value * SLOPE


def test_a_compiled_call_follows_its_function(monkeypatch):
    a = torch.ones(1, 1)
    compiled = torch.compile(lambda function: matmul(a, a, epilogue=function), backend="aot_eager", fullgraph=True)
    assert [compiled(each) for each in (lambda x: x + 1, lambda x: x + 2, math.relu, sloped)] == [2, 3, 1, 1]
    monkeypatch.setitem(globals(), "SLOPE", 5.0)
    assert compiled(sloped) == 5


def test_every_array_of_a_call_may_move():
    scaling = Scaling((1, 32), zero=F32, ordered=True, summed=True)
    problem = Problem(scaling=(scaling, attrs.evolve(scaling, worded=True)), output=Output(scaling, totals="ab"))
    assert parts(problem).keys() <= {*MOVING}


def test_a_closure_is_never_stale():
    a, slope = torch.ones(1, 1), 1.0

    def call(a, **more):
        return matmul(a, a, epilogue=lambda value: value * slope, **more)

    compiled = torch.compile(call, backend="aot_eager")
    for slope in (1.0, 2.0, 3.0, 1.0):
        assert call(a) == compiled(a) == compiled(a, out=torch.zeros(1, 1)) == slope


def test_a_cached_call_clears_what_it_does_not_write_and_follows_every_array(chip):
    pool = numbers(3, 4, 4)
    for turn in (0, 1, 2, 0):
        torch.full((4, 4), 7.0)  # for the allocator to hand out again
        a, x, offsets = numbers(4, 4), pool[turn], torch.tensor([turn, 3])
        got = grouped(a, pool[:2], offsets, epilogue=lambda value, x, y: value + x * y, inputs=(x, turn))
        wanted = torch.cat([a[:turn] @ pool[0], a[turn:3] @ pool[1]]) + x[:3] * turn
        assert got.equal(functional.pad(wanted, (0, 0, 0, 1)))
        wanted = torch.where(torch.ones(4, 4).tril() > 0, a @ a + x, pool[1].T)
        assert matmul(a, a, epilogue=lambda value, x: value + x, inputs=[x], triangle="lower", out=pool[1].T).equal(
            wanted
        )


def test_autocast_and_the_flags(chip):
    a = numbers(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul(a, a, activation="relu").dtype == torch.bfloat16
        assert matmul(a.clone().requires_grad_(), a, gate="halves").dtype == torch.bfloat16
    matmul(a.requires_grad_(), a.detach(), deterministic=False).sum().backward()
    assert not chip.built[-1].deterministic


def test_only_what_follows_a_quantized_product_has_a_derivative():
    w, x, bias = Quantized("i8", numbers(4, 3, dtype=torch.int8), 0.5), numbers(2, 3), numbers(4).requires_grad_()
    matmul(x, w.T, bias=bias, activation="relu").sum().backward()
    assert bias.grad.equal((x @ w.dequantize().T + bias > 0).sum(0).float())
    for b, keywords in [(w.T, {}), (x.T, {"out_dtype": "mxfp4"}), (x.T, {"amax": torch.ones(())})]:
        with pytest.raises(gemmforge.RequestError, match="no derivative"):
            matmul(x.clone().requires_grad_(), b, **keywords)


def test_the_operator():
    arrays = [numbers(3, 2), numbers(2, 2, 4), torch.tensor([1, 2])]
    spelled = gemmforge.torch.fused._spelled(gemmforge.torch.fused.Options(gate="halves", clamp=(0, None)))
    torch.library.opcheck(torch.ops.gemmforge.fused.default, (arrays, "a b offsets", 1.0, 0.0, *spelled))


def test_gradients_without_tokens():
    a, experts, rows = numbers(0, 2).requires_grad_(), numbers(2, 2, 3).requires_grad_(), torch.zeros(0).long()
    grouped(a, experts, torch.zeros(2).long(), gather=rows, scatter=rows, activation="relu").sum().backward()
    assert a.grad.shape == (0, 2) and not experts.grad.any()


@pytest.mark.parametrize("mistake", [{"activation": torch.relu}, {"out_block": 5}, {"inputs": ([1],)}])
def test_mistakes_are_named_beside_a_gradient_too(mistake):
    with pytest.raises(gemmforge.RequestError):
        matmul(torch.ones(1, 1, requires_grad=True), torch.ones(1, 1), **mistake)


def test_a_number_beyond_f32_is_infinite():
    assert matmul(torch.ones(1, 1), torch.ones(1, 1), epilogue=math.maximum, inputs=(1e50,)) == torch.inf


@pytest.mark.filterwarnings("error:gemmforge")
def test_a_compiled_4_bit_result_holds_the_scales_that_it_was_given():
    compiled = torch.compile(matmul, backend="aot_eager", fullgraph=True)
    d = compiled(torch.ones(1, 1), torch.full((1, 2), 4.0), out_dtype="i4", out_scale=torch.tensor([1.0, 2.0]))
    assert d.dequantize().tolist() == [[4, 4]]


@pytest.mark.parametrize("block", [(1, -1), (-1, 2), (None, 1 << 40)])
def test_a_compiled_result_has_the_eager_one_s_blocks(block):
    arguments, keywords = (numbers(3, 2), numbers(2, 4)), {"out_dtype": "i8", "out_block": block}
    eager = matmul(*arguments, **keywords)
    compiled = torch.compile(matmul, backend="aot_eager", fullgraph=True)(*arguments, **keywords)
    assert compiled.block == eager.block and compiled.dequantize().equal(eager.dequantize())
