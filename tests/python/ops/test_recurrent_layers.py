"""LSTM, GRU and RNN, at any length and over packed sequences."""

import flambeau
import pytest
from support import TARGET, assert_same
from torch import nn, randn, tensor
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

LAYERS = [
    lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=4),
    lambda: nn.GRU(3, 5, 2, bidirectional=True),
    lambda: nn.RNN(3, 5, nonlinearity="relu", bias=False),
]
ANY = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


@pytest.mark.parametrize("make", LAYERS)
def test_one_model_serves_every_length_and_batch(make):
    layer = make().eval()
    model = flambeau.compile(layer, (randn(4, 6, 3),), dynamic_shapes=(ANY,), target=TARGET)
    for x in randn(4, 6, 3), randn(1, 1, 3), randn(9, 2, 3):
        assert_same(model(x), layer(x))


class Packed(nn.Module):
    def __init__(self, layer, is_sorted):
        super().__init__()
        self.layer, self.is_sorted = layer, is_sorted

    def forward(self, x, lengths):
        packed, states = self.layer(pack_padded_sequence(x, lengths, True, self.is_sorted))
        whole = pad_packed_sequence(packed, total_length=x.shape[1], padding_value=-1)
        return packed.data, states, pad_packed_sequence(packed, batch_first=True), whole


@pytest.mark.parametrize("make", LAYERS)
def test_packed_sequences_of_mixed_lengths(make):
    module, example = Packed(make(), is_sorted=False).eval(), (randn(3, 6, 3), tensor([2, 5, 3]))
    model = flambeau.compile(module, example, dynamic_shapes=(ANY, {0: Dim.DYNAMIC}), target=TARGET)
    for call in example, (randn(4, 9, 3), tensor([9, 1, 4, 7])), (randn(1, 2, 3), tensor([1])):
        assert_same(model(*call), module(*call))


def test_lengths_that_pytorch_rejects_are_input_errors():
    x = randn(3, 6, 3)
    model = flambeau.compile(Packed(nn.GRU(3, 2), is_sorted=True), (x, tensor([5, 3, 2])))
    for lengths in [2, 5, 3], [7, 3, 2], [5, 3, 0]:
        with pytest.raises(flambeau.InputError):
            model(x, tensor(lengths))
