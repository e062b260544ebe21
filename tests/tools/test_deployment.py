"""Storing, offloading, compiling and exporting each layer."""

import copy

import pytest
import torch

from lswm_kernels._core.tensors import relative_error
from tests.tools.models import TOLERANCE, Padded, build, dynamic_shapes, every_layer, sequence


@every_layer
def test_safetensors(name, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    stored, loaded, x = build(name), build(name), sequence(2, 9)
    safetensors.save_model(stored, tmp_path / "layer.safetensors")
    safetensors.load_model(loaded, tmp_path / "layer.safetensors")
    assert torch.equal(loaded(x), stored(x))


@every_layer
def test_offloading_by_accelerate(name):
    accelerate = pytest.importorskip("accelerate")
    layer, x = build(name), sequence(2, 9)
    assert torch.equal(accelerate.cpu_offload(copy.deepcopy(layer), "cpu")(x), layer(x))


@every_layer
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "IntxWeightOnlyConfig"])
def test_quantisation_by_torchao(name, config):
    quantization = pytest.importorskip("torchao.quantization")
    layer, x = build(name), sequence(2, 9)
    rounded, exact = copy.deepcopy(layer), layer(x)
    quantization.quantize_(layer, getattr(quantization, config)())
    for module, quantised in zip(rounded.modules(), layer.modules(), strict=True):
        if isinstance(module, torch.nn.Linear):
            module.weight.data = quantised.weight.dequantize()
    assert relative_error(layer(x), rounded(x)) < TOLERANCE < relative_error(layer(x), exact)


@every_layer
def test_export(name, tmp_path):
    layer = build(name)
    program = torch.export.export(layer, (sequence(2, 9),), dynamic_shapes=dynamic_shapes())
    torch.export.save(program, tmp_path / "layer.pt2")
    x = sequence(3, 20)
    assert (
        relative_error(torch.export.load(tmp_path / "layer.pt2").module()(x), layer(x)) < TOLERANCE
    )


@pytest.mark.parametrize("tool", ["compile", "export"])
def test_both_directions_with_lengths_need_one_graph(tool):
    layer, graphs, example = Padded(), [], (sequence(2, 9), torch.tensor([9, 4]))
    if tool == "compile":
        model = torch.compile(
            layer, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
        )
    else:
        (sizes,) = dynamic_shapes()
        model = torch.export.export(layer, example, dynamic_shapes=(sizes, {0: sizes[0]})).module()
    for inputs in (example, (sequence(3, 20), torch.tensor([0, 20, 13]))):
        assert relative_error(model(*inputs), layer(*inputs)) < TOLERANCE
    assert len(graphs) <= 1


@every_layer
def test_gradients_of_each_sample_by_torch_func(name):
    layer, x = build(name), sequence(3, 9)

    def loss(weights, sample):
        return torch.func.functional_call(layer, weights, sample[None]).square().sum()

    weights = dict(layer.named_parameters())
    each = torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    layer(x).square().sum().backward()
    assert all(relative_error(each[key].sum(0), p.grad) < TOLERANCE for key, p in weights.items())


@every_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant):
    layer, x = build(name), sequence(3, 9).requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
    torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(x.grad, expected)


@every_layer
@pytest.mark.filterwarnings("ignore:.*torch.jit.script. is deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_refuses(name):
    with pytest.raises(RuntimeError, match=r"TorchScript cannot compile .* use torch\.export"):
        torch.jit.script(build(name))


@pytest.mark.parametrize(
    "name", ["LSWM", "LongConv", pytest.param("H3Conv", marks=pytest.mark.exhaustive)]
)
def test_inductor(name):
    torch.compiler.reset()
    layer = build(name)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for x in (sequence(2, 9).requires_grad_(), sequence(3, 20).requires_grad_()):
        leaves = [x, *layer.parameters()]
        results = [
            [y := f(x), *torch.autograd.grad(y.square().sum(), leaves)] for f in (compiled, layer)
        ]
        assert max(map(relative_error, *results)) < TOLERANCE


@pytest.mark.exhaustive
@every_layer
def test_aot_inductor(name, tmp_path):
    layer = build(name)
    program = torch.export.export(layer, (sequence(2, 9),), dynamic_shapes=dynamic_shapes())
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    x = sequence(3, 20)
    assert relative_error(torch._inductor.aoti_load_package(path)(x), layer(x)) < TOLERANCE
