"""A small speech model with a real fallback: its FFT is too long for an engine, and stays in PyTorch.

trtsplit compile examples/speech.py:model -o out/speech
"""

import torch
from torch import nn


class Speech(nn.Module):
    """A learned filter, a spectrogram of 48 kHz audio, then convolutions over time."""

    def __init__(self) -> None:
        super().__init__()
        self.filter = nn.Conv1d(1, 1, 9, padding=4)
        self.register_buffer("window", torch.hann_window(2048))
        self.encoder = nn.Sequential(nn.Conv1d(1025, 64, 3), nn.GELU(), nn.Conv1d(64, 64, 3), nn.GELU())
        self.head = nn.Linear(64, 30)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        audio = audio - audio.mean(-1, keepdim=True)
        audio = self.filter(audio[:, None] / audio.abs().amax(-1)[:, None, None])[:, 0]
        spectrum = torch.stft(audio, 2048, window=self.window, return_complex=True).abs()
        return self.head(self.encoder(spectrum.log1p()).transpose(1, 2)).softmax(-1)


def model() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """The model and its example inputs."""
    return Speech().eval(), (torch.randn(2, 24000),)
