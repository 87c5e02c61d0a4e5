"""Derivatives, autocast, tracing and layers."""

import copy
import pickle
import sys
from types import ModuleType

import pytest

import gemmforge

torch = pytest.importorskip("torch")
pytest.importorskip("gemmforge.torch")
pytestmark = pytest.mark.parametrize("chip", ["resident"], indirect=True)

SHAPES = [
    ((3, 2), (2, 4)),
    ((2, 3, 2), (2, 4)),
    ((3, 2), (2, 2, 4)),
    ((2, 1, 3, 2), (2, 2, 1)),
    ((2,), (2, 4)),
    ((2,), (3, 2, 4)),
    ((2, 3, 2), (2,)),
    ((2,), (2,)),
    ((3, 0), (0, 4)),
]


def leaves(*shapes, dtype=torch.float64):
    return [torch.randint(-2, 3, shape).to(dtype).requires_grad_() for shape in shapes]


def ours(a, b, c, bias):
    return gemmforge.matmul(a, b, c=c, bias=bias, alpha=2, beta=-3, device="toy:0")


def registered(a, b, c, bias):
    return torch.ops.gemmforge.matmul(a, b, c, bias, 2.0, -3.0, device="toy:0")


def theirs(a, b, c, bias):
    return 2 * (a @ b) - 3 * c + (bias if b.dim() > 1 else bias[0])


def with_gradients(function, inputs):
    result = function(*inputs)
    first = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
    return result, first, torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


@pytest.mark.parametrize("function", [ours, registered])
@pytest.mark.parametrize(("a", "b"), SHAPES)
def test_first_and_second_derivatives(chip, function, a, b):
    inputs = leaves(a, b, (torch.ones(a) @ torch.ones(b)).shape[-1:], (1, *b[1:])[-1:])
    torch.testing.assert_close(with_gradients(function, inputs), with_gradients(theirs, inputs), atol=0, rtol=0)


@pytest.mark.filterwarnings("error")  # torch warns where it loops instead
@pytest.mark.parametrize("shapes", SHAPES)
def test_vmap_is_one_batch(shapes, chip):
    a, b = (each.detach() for each in leaves(*shapes))
    own = (*shapes, (a @ b).shape[-1:], shapes[1][1:][-1:] or (1,))
    for axes in (
        (0, None, None, None),
        (None, -1, 0, None),
        (None, None, -1, None),
        (-1, 0, None, 0),
        (None,) * 3 + (1,),
    ):
        sizes = [x if axis is None else (*x, 3) if axis else (3, *x) for x, axis in zip(own, axes, strict=True)]
        inputs = [each.detach() for each in leaves(*sizes)]
        assert torch.equal(torch.vmap(ours, axes)(*inputs), torch.vmap(theirs, axes)(*inputs))
    bias = inputs[3]
    found = torch.vmap(lambda bias: gemmforge.matmul(a, b, bias=bias), 1)(bias)
    assert torch.equal(found, torch.vmap(lambda bias: theirs(a / 2, b, 0, bias), 1)(bias))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_is_refused(chip):
    with pytest.raises(gemmforge.RequestError, match="dense"):
        gemmforge.matmul(torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)]), torch.ones(3, 2))


def test_transforms_and_forward_mode(chip):
    inputs, tangents = (tuple(each.detach() for each in leaves((3, 2), (2, 4), (3, 4), (4,))) for _ in range(2))

    def results(function):
        gradient = torch.func.grad(lambda *inputs: function(*inputs).square().sum(), (0, 1, 2, 3))
        samples = torch.func.vmap(gradient, (0, None, None, None))(torch.stack([inputs[0], tangents[0]]), *inputs[1:])
        with torch.autograd.forward_ad.dual_level():
            dual = function(inputs[0], torch.autograd.forward_ad.make_dual(inputs[1], tangents[1]), *inputs[2:])
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return samples, tangent, torch.func.jvp(function, inputs, tangents)

    torch.testing.assert_close(results(ours), results(theirs), atol=0, rtol=0)


def test_opcheck(chip):
    a, weight, c, bias = leaves((2, 3, 5), (4, 5), (3, 4), (4,), dtype=torch.bfloat16)
    operator = torch.ops.gemmforge.matmul.default
    torch.library.opcheck(operator, (a, weight.detach().T.requires_grad_(), c, bias, 2.0, 0.5), {"device": "toy:0"})
    torch.library.opcheck(operator, (a, *leaves((5,), dtype=a.dtype)), {"out_dtype": "f32", "device": "toy:0"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [ours, registered])
def test_autocast(chip, function, dtype):
    inputs = leaves((3, 2), (2, 4), (3, 4), (4,), dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        result = function(*inputs)
    assert result.dtype == dtype and result.float().equal(theirs(*inputs))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (result, theirs(*inputs))))


def test_a_layer_under_autocast_builds_nothing_after_prepare(chip, toy):
    layer = gemmforge.torch.Linear(5, 7)
    with torch.autocast("cpu", torch.bfloat16):
        gemmforge.prepare(layer.weight.T, max_m=70)
        before = len(toy.planner.built), chip.loads
        for m in (1, 3, 70):
            assert layer(torch.ones(m, 5)).dtype == torch.bfloat16
        assert gemmforge.kernel_for(torch.ones(3, 5), layer.weight.T).problem.a.name == "bf16"
    assert (len(toy.planner.built), chip.loads) == before


def test_a_compiled_call_with_out_is_not_cast(chip):
    a, b, out = torch.full((2, 1), 257.0), torch.ones(1, 3), torch.zeros(2, 3)
    compiled = torch.compile(lambda: gemmforge.matmul(a, b, out=out), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        compiled()
    assert (out == 257).all()


def test_compiles_whole_and_once_for_all_sizes(chip):
    layer = gemmforge.torch.Linear(5, 7, run_on="toy:0")

    def model(x, y, out):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = layer(x)
        gemmforge.matmul(hidden.detach(), y.detach(), out=out, device="toy:0")
        return gemmforge.matmul(hidden, y, alpha=2, out_dtype=torch.float32, device="toy:0")

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for m, n in [(3, 4), (9, 6), (11, 2)]:
        x, y = *leaves((8, m, 5), dtype=torch.float32), *leaves((7, n), dtype=torch.bfloat16)
        outs = torch.zeros(8, m, n), torch.ones(8, m, n)
        with torch.compiler.set_stance("default" if m == 3 else "fail_on_recompile"):
            results = [function(x, y, out) for function, out in zip((compiled, model), outs, strict=True)]
        gradients = [torch.autograd.grad(each.sum(), (x, y, *layer.parameters())) for each in results]
        torch.testing.assert_close((results[0], gradients[0], outs[0]), (results[1], gradients[1], outs[1]))


def test_linear_is_one_launch_and_its_gradient_has_the_weights_layout(chip):
    layer = gemmforge.torch.Linear(5, 7, run_on="toy:0")
    result = layer(torch.randn(3, 2, 5).transpose(0, 1))
    assert [(call["m"], call["bias"], call["b"]) for call in chip.calls] == [
        (6, layer.bias.data_ptr(), layer.weight.data_ptr())
    ]
    assert torch.autograd.grad(result.sum(), layer.weight)[0].is_contiguous()


def test_swapping_keeps_parameters_ties_and_subclasses(chip):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), Doubled(4, 4), torch.nn.Linear(4, 9))
    model[3].weight = model[0].weight
    original, parameters, tokens = copy.deepcopy(model), list(model.parameters()), torch.tensor([[1, 8, 3]])
    assert gemmforge.torch.swap_linear(model, run_on="toy:0") is model
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and type(model[2]) is Doubled
    assert model.state_dict().keys() == original.state_dict().keys()
    gradients = [
        torch.autograd.grad(each(tokens).square().sum(), list(each.parameters())) for each in (model, original)
    ]
    torch.testing.assert_close(*gradients)
    assert len(chip.calls) == 6
    assert type(pickle.loads(pickle.dumps(model[1]))) is gemmforge.torch.Linear


def test_swapping_conv1d(chip, monkeypatch):
    package, module = ModuleType("transformers"), ModuleType("transformers.pytorch_utils")
    package.pytorch_utils = module
    module.Conv1D = type("Conv1D", (torch.nn.Module,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, "transformers", package)
    layer, x = module.Conv1D(), torch.randn(2, 3)
    layer.weight, layer.bias = torch.nn.Parameter(torch.randn(3, 4)), torch.nn.Parameter(torch.randn(4))
    try:
        gemmforge.torch.swap_linear(layer, run_on="toy:0")
    finally:
        sys.modules.pop("gemmforge.torch.conv1d")
    assert isinstance(layer, module.Conv1D)
    torch.testing.assert_close(layer(x), x @ layer.weight + layer.bias)


def test_export_and_inference_mode(chip):
    layer, x = gemmforge.torch.Linear(5, 7), torch.randn(3, 5)
    expected, exported = torch.nn.Linear.forward(layer, x), torch.export.export(layer, (x,))
    torch.testing.assert_close(exported.module()(x), expected)
    with torch.inference_mode():
        torch.testing.assert_close(torch.ops.gemmforge.matmul(x.clone(), layer.weight.T, None, layer.bias), expected)
        torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), expected)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("narrow", ["int8", "float8_e4m3fn", "float16"])
def test_a_gradient_is_not_rounded_to_the_other_operands_narrower_type(chip, interpreter, narrow, side, grouped):
    learned = torch.ones(4, 4, requires_grad=True)
    a, b = (learned, torch.ones(4, 4).to(getattr(torch, narrow)))[:: -1 if side else 1]
    result = gemmforge.grouped_matmul(a, b[None], torch.tensor([4])) if grouped else gemmforge.matmul(a, b)
    result.backward(torch.full_like(result, 2.0**-30))
    assert (learned.grad == 2.0**-28).all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("named", [{}, {"dtype": "tf32"}, {"batch_invariant": True}], ids=str)
def test_gradients_are_multiplied_as_the_product_was(chip, monkeypatch, named, grouped, compiled):
    def record(a, b, c, bias, alpha, beta, options, *rest, **more):
        seen.append((options.dtype, options.batch_invariant))
        result = a @ b
        return result[0].clone() if "offsets" in more.get("further", ()) else result

    def model(a, b):
        if grouped:
            return gemmforge.grouped_matmul(a, b[None], torch.tensor([3]), **named)
        return gemmforge.matmul(a, b, **named)

    seen = []
    monkeypatch.setattr(gemmforge.torch.eager, "multiply", record)
    torch.compiler.reset()
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    model(*leaves((3, 2), (2, 4), dtype=torch.float32)).sum().backward()
    assert seen == [(named.get("dtype"), named.get("batch_invariant", False))] * 3
