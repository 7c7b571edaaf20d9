"""Spoken digit classification. A run trains a model on each half of the speakers, and evaluates it on the other."""

from itertools import pairwise, product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.io import wavfile  # type: ignore[import-untyped]
from torch import Tensor, nn

from ..stage import StageConfig
from ..training import LabeledSplit, TrainFunction, build_conv_block, compute_example_errors, run_trial

SPEAKER_GROUPS = (("george", "jackson", "lucas"), ("nicolas", "theo", "yweweler"))
# Each speaker recorded 50 takes of each digit.
TRAIN_TAKES = range(20)
VALIDATION_TAKES = range(20, 30)
TEST_TAKES = range(30, 50)
CLASS_COUNT = 10

SAMPLE_RATE = 8000
FFT_SIZE = 256
HOP_LENGTH = 200
MEL_BAND_COUNT = 32
FRAME_COUNT = 32

CHANNELS = (16, 32, 64, 64)
STEP_COUNT = 500
BATCH_SIZE = 32
MAX_TIME_SHIFT = 4  # in frames


def run_digits(config: StageConfig) -> None:
    directory = config.data_directory / "spoken-digits"
    evaluation_takes = TEST_TAKES if config.is_test else VALIDATION_TAKES
    folds = []
    for train_speakers, evaluation_speakers in zip(SPEAKER_GROUPS, reversed(SPEAKER_GROUPS), strict=True):
        train_split = _read_recordings(directory, train_speakers, TRAIN_TAKES)
        evaluation_split = _read_recordings(directory, evaluation_speakers, evaluation_takes)
        folds.append((train_split, evaluation_split))

    def train_and_score(train: TrainFunction) -> Tensor:
        errors = [
            compute_example_errors(_train_classifier(train, train_split), evaluation_split)
            for train_split, evaluation_split in folds
        ]
        return torch.cat(errors)

    run_trial(config, train_and_score, metric="percent error", higher_is_better=False)


def _read_recordings(directory: Path, speakers: tuple[str, ...], takes: range) -> LabeledSplit:
    """Return spectrograms of shape (N, 1, MEL_BAND_COUNT, FRAME_COUNT), and their digits."""
    filter_bank = _build_mel_filter_bank()
    spectrograms = []
    labels = []
    for digit, speaker, take in product(range(CLASS_COUNT), speakers, takes):
        _, samples = wavfile.read(directory / f"{digit}_{speaker}_{take}.wav")
        spectrograms.append(_compute_log_mel_spectrogram(samples, filter_bank))
        labels.append(digit)
    return torch.stack(spectrograms).unsqueeze(1), torch.tensor(labels)


def _build_mel_filter_bank() -> Tensor:
    """Return triangular filters that are evenly spaced on the mel scale, with shape (bands, frequencies)."""
    mels = np.log1p(np.fft.rfftfreq(FFT_SIZE, d=1 / SAMPLE_RATE) / 700)
    positions = mels / mels[-1] * (MEL_BAND_COUNT + 1)
    centers = np.arange(1, MEL_BAND_COUNT + 1)[:, None]
    return torch.from_numpy(1 - np.abs(positions - centers)).clamp(min=0).float()


def _compute_log_mel_spectrogram(samples: np.ndarray, filter_bank: Tensor) -> Tensor:
    """Center-crop or pad `samples` to `FRAME_COUNT` frames, and standardize the log power, floored at -50 dB."""
    padding = (FRAME_COUNT - 1) * HOP_LENGTH - len(samples)
    waveform = F.pad(torch.from_numpy(samples).float(), (padding // 2, padding - padding // 2))
    spectrum = torch.stft(waveform, FFT_SIZE, HOP_LENGTH, window=torch.hann_window(FFT_SIZE), return_complex=True)
    power = filter_bank @ spectrum.abs() ** 2
    log_power = (power / power.max() + 1e-5).log()
    return F.layer_norm(log_power, (MEL_BAND_COUNT, FRAME_COUNT))


def _build_model() -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((1, *CHANNELS)):
        layers += [*build_conv_block(in_channels, out_channels, ndim=2), nn.MaxPool2d(2)]
    total_stride = 2 ** len(CHANNELS)
    feature_count = CHANNELS[-1] * (MEL_BAND_COUNT // total_stride) * (FRAME_COUNT // total_stride)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(feature_count, CLASS_COUNT))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _train_classifier(train: TrainFunction, train_split: LabeledSplit) -> nn.Module:
    inputs, labels = train_split

    def compute_loss(model: nn.Module) -> Tensor:
        indices = torch.randperm(len(labels))[:BATCH_SIZE]
        shift = int(torch.randint(-MAX_TIME_SHIFT, MAX_TIME_SHIFT + 1, size=()))
        return F.cross_entropy(model(inputs[indices].roll(shift, dims=-1)), labels[indices])

    return train(_build_model(), compute_loss, STEP_COUNT)
