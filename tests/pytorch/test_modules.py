import copy
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

from nybble import FormatError, InputError, QTensor, gguf, nn
from tests.support.kernels import BOUNDS, error, randn, random_bytes
from tests.support.models import write_parts

TOKENS = torch.tensor([3, 0, 39, 7])


def weights(*shape, format="Q8_0", seed=0):
    return QTensor.from_bytes(random_bytes(format, shape, seed), format, shape)


class Network(torch.nn.Module):
    def __init__(self, format="Q8_0", seed=0):
        super().__init__()
        self.embedding = nn.Embedding(weights(40, 64, format=format, seed=seed))
        self.experts = nn.Experts(weights(3, 64, 64, seed=seed), randn(3, 64, seed=seed), scale=randn(3, seed=seed))
        self.output = nn.Linear(self.embedding.weight, randn(40, seed=seed))

    def forward(self, tokens):
        return self.output(self.experts(self.embedding(tokens), tokens[:, None] % 4)[:, 0])


def test_modules_compute_what_dense_ones_do(device):
    network = Network()
    table, stack, ids = network.embedding.weight.dequantize(), network.experts.weight.dequantize(), TOKENS % 4 % 3
    mixed = (stack[ids] @ table[TOKENS, :, None])[..., 0] * network.experts.scale[ids, None] + network.experts.bias[ids]
    expected = (mixed * (TOKENS % 4 < 3)[:, None]) @ table.T + network.output.bias
    assert error(network.to(device)(TOKENS.to(device)).detach(), expected.detach()) < BOUNDS["fast"]


def test_moves_and_copies_keep_tied_weights_tied(device):
    network = Network()
    blocks = network.output.weight.to_bytes()
    for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        twin.to(device, torch.bfloat16)
        assert twin.output.weight is twin.embedding.weight
        assert (twin.output.weight.device, twin.output.weight.to_bytes()) == (torch.device(device), blocks)
        assert pickle.loads(pickle.dumps(twin))(TOKENS.to(device)).dtype == torch.bfloat16
    assert network(TOKENS).dtype == torch.float32


def test_a_state_dict_carries_blocks_and_format_between_devices(device):
    source, target = Network("IQ4_NL").to(device), Network("Q4_0", seed=1)
    target.load_state_dict(state := load(save(source.state_dict())))
    assert (target.output.weight.format.name, target.output.weight is target.embedding.weight) == ("IQ4_NL", True)
    assert_close(target(TOKENS), source.cpu()(TOKENS), rtol=0, atol=0)
    assert target.load_state_dict({}, strict=False).missing_keys[:2] == ["embedding.weight", "embedding.weight_type"]
    with pytest.raises(RuntimeError, match=r"output.weight is not the blocks of .* \(40, 64\)"):
        target.load_state_dict(state | {"output.weight": state["output.weight"][1:]})


def test_modules_compile_and_train_their_biases_under_autocast(device):
    network, tokens = Network().to(device), TOKENS.to(device)
    gradients = []
    for run in (network, torch.compile(network, fullgraph=True, backend="aot_eager")):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            y = run(tokens)
        assert y.dtype == torch.bfloat16
        gradients.append(torch.autograd.grad(y.float().square().sum(), list(network.parameters())))
    assert_close(*gradients)


def test_a_packed_weight_refuses_what_would_need_it_expanded():
    layer = nn.Linear(weights(4, 32))
    for use in (lambda: layer.weight.data, lambda: torch.mm(randn(2, 4), layer.weight)):
        with pytest.raises(InputError, match="dequantize"):
            use()
    with pytest.raises(InputError, match=r"^bias has shape \(5,\)"):
        nn.Linear(layer.weight, randn(5))


class Foreign(torch.nn.Module):
    """Tied weights, buffers, a convolution, and parents that read their children's weights."""

    def __init__(self):
        super().__init__()
        self.embedding, self.output = torch.nn.Embedding(40, 64), torch.nn.Linear(64, 40, bias=False)
        self.output.weight = self.embedding.weight
        self.convolution, self.norm = torch.nn.Conv1d(4, 4, 1), torch.nn.BatchNorm1d(4)
        self.block = torch.nn.TransformerEncoderLayer(64, 2, 32, batch_first=True)

    def forward(self, tokens):
        x = self.block(self.norm(self.convolution(self.embedding(tokens[None]))))
        return self.output(x) + torch.nn.functional.linear(x, self.embedding.weight)


@pytest.fixture
def foreign(tmp_path):
    torch.manual_seed(0)
    dense = Foreign().eval()
    arrays = {f"net.{key}": np.atleast_1d(value.float().numpy()) for key, value in dense.state_dict().items()}
    del arrays["net.output.weight"]
    packed = {name: "Q8_0" for name, array in arrays.items() if array.ndim == 2}
    file = gguf.open(write_parts(tmp_path / "net.gguf", {}, arrays, packed))
    for name in packed:
        values = QTensor.from_bytes(file.data(name), "Q8_0", arrays[name].shape, "reference").dequantize()
        dense.get_parameter(name[4:]).data = values
    return file.path, dense


def test_load_gguf_fills_any_module(foreign, device):
    with torch.device("meta"):
        module = Foreign().eval()
    assert nn.load_gguf(module, foreign[0], device, rename=lambda name: name.removeprefix("net.")) is module
    assert [type(it) for it in (module.embedding, module.block.linear1)] == [nn.Embedding, nn.Linear]
    assert module.output.weight is module.embedding.weight
    with torch.no_grad():
        assert error(module(TOKENS.to(device)), foreign[1](TOKENS)) < BOUNDS["fast"]


def test_load_gguf_changes_nothing_unless_all_fits(foreign):
    module = Foreign()
    with pytest.raises(FormatError, match=r"lacks the module's tensor 'embedding.weight' \(and 20 more\)"):
        nn.load_gguf(module, foreign[0])
    module.block.linear2 = torch.nn.Linear(64, 32)
    with pytest.raises(FormatError, match=r"shape \[64, 32\], and the module's 'block.linear2.weight' has \[32, 64\]"):
        nn.load_gguf(module, foreign[0], rename=lambda name: name[4:])
    del module.block
    with pytest.raises(FormatError, match="no place for its tensor 'net"):
        nn.load_gguf(module, foreign[0], rename=lambda name: name[4:])
    assert type(module.embedding) is torch.nn.Embedding
    assert type(nn.load_gguf(module, foreign[0], rename=lambda name: name[4:], strict=False).embedding) is nn.Embedding


def test_load_gguf_reads_integers_and_reshaped_tensors(tmp_path):
    module, raw = torch.nn.Linear(8, 4, bias=False), random_bytes("Q8_0", (1, 32))
    module.register_buffer("count", torch.zeros(1, dtype=torch.int64))
    tensors = [gguf.TensorInfo.of("weight", "Q8_0", (1, 32)), gguf.TensorInfo.of("count", "I64", (1,))]
    gguf.write(tmp_path / "a.gguf", {"comfy.gguf.orig_shape.weight": [4, 8]}, tensors, [raw, np.array([2**40 + 1])])
    nn.load_gguf(module, tmp_path / "a.gguf")
    assert module.count.item() == 2**40 + 1
    assert_close(module.weight.data, QTensor.from_bytes(raw, "Q8_0", (32,)).dequantize().view(4, 8))
