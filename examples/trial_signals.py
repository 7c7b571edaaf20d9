"""Compare pooling configs on 1D signals: with dropout, with a strength ramp, and with a different learning rate."""

import torch
import torch.nn.functional as F
from torch import nn

from momentpool.lab import trial

STEP_COUNT = 80
BATCH_SIZE = 32
SIGNAL_LENGTH = 128


def generate_tone_signals(signal_count, seed):
    """Return noisy signals that contain a short tone, and their labels, which select one of three frequencies."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (signal_count,), generator=generator)
    centers = SIGNAL_LENGTH * torch.rand(signal_count, 1, generator=generator)
    time = torch.arange(SIGNAL_LENGTH) - centers
    frequencies = 0.4 + 0.4 * labels[:, None]
    envelopes = torch.exp(-((time / 16) ** 2))
    tones = 2 * torch.sin(time * frequencies) * envelopes
    signals = tones + torch.randn(tones.shape, generator=generator)
    return signals.unsqueeze(1), labels


def build_model():
    layers = []
    for in_channels in (1, 16):
        layers += [nn.Conv1d(in_channels, 16, 9), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(3, stride=2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 3))


train_signals, train_labels = generate_tone_signals(120, seed=0)
test_signals, test_labels = generate_tone_signals(1000, seed=1)


def train_and_evaluate(swap, seed):
    """Return whether each test signal is misclassified."""
    model = swap(build_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=swap.setting("lr", 0.01))
    for step in range(STEP_COUNT):
        swap.progress(step / STEP_COUNT)
        indices = torch.randint(len(train_signals), (BATCH_SIZE,))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(train_signals[indices]), train_labels[indices])
        loss.backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        return model(test_signals).argmax(dim=1) != test_labels


pools = ["max", "max:dropout=0.3", "max:lr=0.0003", "moment:strength=0.5:ramp=0.5"]
result = trial(train_and_evaluate, pools, seeds=5, higher_is_better=False, metric="error rate", out="signals")
