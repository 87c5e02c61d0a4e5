"""Derivatives through torch's compiler, exporter and transforms, and the tensors that those hand to a layer."""

import copy

import pytest

import gemmforge
from gemmforge import RequestError, grouped_matmul, matmul

torch = pytest.importorskip("torch")
pytest.importorskip("gemmforge.torch")
pytestmark = [pytest.mark.parametrize("chip", ["resident"], indirect=True), pytest.mark.usefixtures("interpreter")]
func, nn, duals = torch.func, torch.nn, torch.autograd.forward_ad
ENDS = torch.tensor([1, 3])

CALLS = {  # ours, and torch's
    "plain": (matmul, torch.matmul),
    "activation": (lambda x, w: matmul(x, w, activation="relu"), lambda x, w: (x @ w).relu()),
    "triangle": (lambda x, w: matmul(x, w, triangle="upper"), lambda x, w: (x @ w).triu()),
    "groups": (
        lambda x, w: grouped_matmul(x, torch.stack([w, 2 * w]), ENDS),
        lambda x, w: torch.cat([x[:1] @ w, 2 * x[1:] @ w]),
    ),
}


def whole(*shape):
    return (2 * torch.randint(-2, 2, shape) + 1).double()  # odd, so that no sum of three is at ReLU's corner


def forward_mode(f):
    def tangent(w):
        with duals.dual_level():
            return duals.unpack_dual(f(duals.make_dual(w, w * w))).tangent

    return tangent


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda w: f(w).square().sum()),
    "jvp": lambda f: lambda w: func.jvp(f, (w,), (w * w,))[1],
    "duals": forward_mode,
    "per sample": lambda f: lambda w: func.vmap(func.grad(lambda w: f(w).square().sum()))(torch.stack([w, -w])),
}


def compiled(function, backend="aot_eager", **more):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | more)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("call", CALLS)
def test_a_compiled_transform(chip, call, transform, backend):
    (ours, theirs), x, w, of = CALLS[call], whole(3, 3), whole(3, 3), TRANSFORMS[transform]
    assert torch.equal(compiled(of(lambda w: ours(x, w)), backend)(w), of(lambda w: theirs(x, w))(w))


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize(
    ("call", "inner"),
    [
        ("plain", func.jacfwd),
        ("plain", func.jacrev),
        pytest.param("groups", func.jacfwd, marks=pytest.mark.full),
        ("groups", func.jacrev),
    ],
)
def test_second_derivatives_in_either_mode(chip, call, inner, outer):
    w = whole(3, 3)
    ours, theirs = (outer(inner(lambda w, f=f: f(f(w, w), w).sum()))(w) for f in CALLS[call])
    assert theirs.any() and torch.equal(ours, theirs)


class Residual(nn.Module):
    def __init__(self, call, w):
        super().__init__()
        self.call, self.w = call, nn.Parameter(w.clone())

    def forward(self, x):
        return x + self.call(x, self.w)


def gradients(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_an_exported_program_keeps_its_gradients(chip, call, recording):
    x, w = whole(3, 3), whole(3, 3)
    ours, theirs = (Residual(each, w) for each in CALLS[call])
    with torch.set_grad_enabled(recording):
        program = torch.export.export(ours, (x,))
    for each in (program, program.run_decompositions()):
        torch.testing.assert_close(gradients(each.module(), x), gradients(theirs, x), atol=0, rtol=0)


def test_what_has_no_derivative_says_so_in_a_graph_and_under_a_transform(chip):
    x, w = whole(3, 3).float(), whole(3, 3).float()
    with torch.no_grad():
        program = torch.export.export(Residual(lambda x, w: matmul(x, w, epilogue=lambda v: v * v), w), (x,))
        assert torch.equal(program.module()(x), x + (x @ w) ** 2)
    with pytest.raises(RequestError, match="traced without a derivative"):
        program.module()(x)
    codes = gemmforge.Quantized("i8", w.to(torch.int8), torch.ones(3))
    for transform in TRANSFORMS.values():
        for run in (lambda f: f, compiled):
            with pytest.raises(Exception, match="Quantized operand has no derivative"):
                run(transform(lambda x: matmul(x, codes.T)))(x)
    with pytest.raises(RequestError, match="get no gradient"):
        TRANSFORMS["jvp"](lambda alpha: matmul(x, w, alpha=alpha))(torch.tensor(2.0))
    assert torch.equal(func.vmap(lambda x: matmul(x, codes.T))(x[:, None])[:, 0], x @ w.T)
    assert torch.equal(func.grad(lambda bias: matmul(x, codes.T, bias=bias).sum())(x[0]), torch.full((3,), 3.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_experts_bias_gradient_is_summed_in_f32(chip, dtype):
    a, bias = torch.ones(3072, 1, dtype=dtype), torch.zeros(1, 1, dtype=dtype, requires_grad=True)
    grouped_matmul(a, a[None, :1], torch.tensor([3072]), bias=bias).sum().backward()
    assert bias.grad.item() == 3072


def test_gradients_with_nothing_to_gather_and_without_experts(chip):
    experts, bias = whole(1, 2, 2).requires_grad_(), whole(0, 2).requires_grad_()
    assert not grouped_matmul(whole(0, 2), experts, ENDS[:1], gather=torch.tensor([-1])).any()
    with pytest.raises(RequestError, match="at least one item"):
        func.vmap(lambda x: grouped_matmul(x, experts, ENDS[:1]))(whole(0, 3, 2))
    assert not grouped_matmul(whole(3, 2), experts[:0], ENDS[:0], bias=bias).any()


def penalty(model, x):
    """torch gives the second derivative of `abs` as a tensor of zeros without memory."""
    (slope,) = torch.autograd.grad(model(x).abs().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model[0].weight)


def operations(model, x):
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def jagged(model, x):
    rows = torch.nested.as_nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    return (rows + model[0](rows)).values()


USES = {
    "penalty": penalty,
    "operations": operations,
    "jagged": jagged,
    "nested": lambda model, x: model[0](torch.nested.as_nested_tensor([x[:1], x[1:]])).unbind(),
    "vmap": lambda model, x: func.vmap(model)(x),
    "jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "batched": lambda model, x: torch.autograd.grad(
        model(x), model[0].weight, x.expand(2, -1, -1), is_grads_batched=True
    ),
    "functionalize": lambda model, x: func.functionalize(model)(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("use", USES)
def test_a_swapped_layer_does_what_torchs_did(chip, use):
    theirs, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)).double(), whole(4, 3).requires_grad_()
    ours = gemmforge.torch.swap_linear(copy.deepcopy(theirs))
    for _ in "ab":  # planned, and cached
        torch.testing.assert_close(USES[use](ours, x), USES[use](theirs, x))


def test_a_tensor_of_zeros_without_memory_is_not_taken_for_a_cached_call(chip):
    x = whole(3, 3)
    assert matmul(x, x.clone()).any() and not matmul(x, torch._efficientzerotensor((3, 3), dtype=x.dtype)).any()


@pytest.mark.parametrize(
    "mistake",
    [{"bias": (1, 3)}, {"bias": (2, 1)}, {"bias": (1,)}, {"row_scale": (4,)}, {"scatter": (1,)}, {"c": (2, 3, 3)}],
    ids=str,
)
def test_a_compiled_gradient_refuses_the_shapes_that_a_plain_call_does(chip, mistake):
    given = {name: torch.zeros(shape, dtype=int if name == "scatter" else float) for name, shape in mistake.items()}

    def call(x):
        return grouped_matmul(x, torch.stack([x, x]), ENDS, **given)

    for run in (call, compiled(call)):
        with pytest.raises(Exception, match=r"has shape|expand"):
            run(whole(3, 3).requires_grad_())


@pytest.mark.parametrize("call", [torch.ops.gemmforge.matmul, lambda x, w: grouped_matmul(x, w[None], ENDS[1:])])
def test_compiled_autograd_and_an_operand_that_no_gradient_needs(chip, call):
    x, w = whole(3, 3).requires_grad_(), whole(3, 3)
    hidden = x * 1
    hidden += call(hidden, w)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda loss: loss.backward(), "eager", fullgraph=False)(hidden.sum())
    assert torch.equal(x.grad, (1 + w.sum(1)).expand(3, 3))


def test_a_lists_results_change_one_without_the_other(chip):
    x, scale = whole(3, 3), whole(3, 3).requires_grad_()
    first, second = matmul([x, -x], x)
    total = (first * scale).sum()
    second.relu_()
    assert torch.equal(torch.autograd.grad(total, scale)[0], x @ x)


def test_quantized_matrices_are_made_beside_a_graph_and_indexed_in_it(chip):
    x, codes = whole(3, 3).float(), whole(2, 3, 3).to(torch.int8)

    def made(x):
        weights = gemmforge.Quantized("i8", codes[0], x[0]).T
        return matmul(gemmforge.quantize(x + 1, "i8"), weights) + weights.dequantize()

    assert torch.equal(compiled(made, fullgraph=False)(x), made(x))
    stack = gemmforge.Quantized("i8", codes, torch.ones(2, 3))
    assert torch.equal(compiled(lambda x: matmul(x, stack[1].to(x.device).T))(x), x @ codes[1].T.float())
