from collections import Counter
from dataclasses import replace

import pytest
import torch
from support.tiny_models import synthesize_speech

from allm.baselines.spectral.features import extract_features
from allm.baselines.spectral.networks import build_cnn_lstm, build_mfaan
from allm.baselines.spectral.options import CnnLstmOptions, MfaanOptions


@pytest.mark.parametrize(
    ("build_network", "options", "expected_layer_counts"),
    [
        (build_cnn_lstm, CnnLstmOptions(features=["mfcc,cqcc,chroma"], fusion="early"), {"Conv2d": 3, "LSTM": 1}),
        (build_cnn_lstm, CnnLstmOptions(features=["mfcc", "Chroma"], fusion="late"), {"Conv2d": 6, "LSTM": 2}),
        (build_cnn_lstm, CnnLstmOptions(features=["spectrogram"], architecture="cnn"), {"Conv2d": 3, "LSTM": 0}),
        (
            build_cnn_lstm,
            CnnLstmOptions(features=["mfcc"], architecture="lstm", lstm_units=64),
            {"Conv2d": 0, "LSTM": 1},
        ),
        (build_mfaan, MfaanOptions(), {"Conv1d": 9, "Linear": 3}),
        (build_mfaan, MfaanOptions(features=["lfcc", "chroma"]), {"Conv1d": 6, "Linear": 3}),
        (build_mfaan, MfaanOptions(architecture="cnn"), {"Conv1d": 2, "Linear": 1}),
    ],
)
def test_network_has_expected_layers_and_nonzero_gradients(build_network, options, expected_layer_counts):
    torch.manual_seed(0)
    options = replace(options, window_seconds=0.5)
    network = build_network(options)
    layer_counts = Counter(type(module).__name__ for module in network.modules())
    assert {name: layer_counts[name] for name in expected_layer_counts} == expected_layer_counts

    features = extract_features([synthesize_speech(0.5, seed) for seed in range(4)], options).requires_grad_()
    network(features, torch.tensor([0, 1, 0, 1]))["loss"].backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert all(gradient.any() for gradient in features.grad.split(options.feature_sizes, 1))
