"""torch's layers for sequences that read a tensor's values in Python."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from helpers import Lambda, assert_matches, export, operators
from onnxport import Axis, Input

BATCH, TIME = Axis("batch", 2), Axis("time", 5, max=20)
PADDED = {"x": Input((BATCH, TIME, 4)), "lengths": Input((BATCH,), "int64")}


class Unsorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 3, bidirectional=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed, state = self.lstm(packed)
        packed, last = self.gru(packed._replace(data=packed.data * 2), state[0][:2, :, :3])
        whole = pad_packed_sequence(packed, True, -1.0, total_length=x.shape[1])[0]
        return pad_packed_sequence(packed), whole, state, last


@pytest.mark.parametrize(("exporter", "opset"), [("torchscript", 11), ("dynamo", 18)])
def test_packed_sequences_take_any_lengths(exporter, opset):
    model = Unsorted()
    options = {"optimize": False, "verify": exporter == "torchscript"}
    result = export(model, PADDED, exporter=exporter, opset=opset, **options)
    assert "sorted" not in " ".join(result.notices)
    assert operators("model.onnx").count("LSTM") == 2
    for steps, lengths in ((9, [2, 7, 1, 7]), (1, [1]), (20, [19, 20])):
        x = torch.randn(len(lengths), steps, 4)
        assert_matches("model.onnx", model, x, torch.tensor(lengths))


def test_a_model_that_needs_sorted_lengths_is_checked_on_such():
    rnn = nn.RNN(4, 3, nonlinearity="relu", bias=False)

    def function(x, lengths):
        return rnn(pack_padded_sequence(x, lengths.tolist(), batch_first=True))[0].data

    model = Lambda(function, rnn=rnn)
    assert "sorted with the longest first" in " ".join(export(model, PADDED).verification.caveats)
    assert_matches("model.onnx", model, torch.randn(3, 8, 4), torch.tensor([6, 6, 2]))


def test_the_mask_of_a_transformer_stays_an_input():
    net = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8, batch_first=True), 1)
    model = Lambda(lambda x, mask: net(x, x, tgt_mask=mask), net=net)
    export(model, {"x": Input((BATCH, 5, 4)), "mask": Input((5, 5), range=(-3, 0))}, optimize=False)
    for mask in (-torch.rand(5, 5), nn.Transformer.generate_square_subsequent_mask(5)):
        assert_matches("model.onnx", model, torch.randn(3, 5, 4), mask)
