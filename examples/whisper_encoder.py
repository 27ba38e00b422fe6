"""One artifact from a waveform of any length to the states of Whisper's encoder.

python examples/whisper_encoder.py whisper.flam
"""

import sys

import flambeau
import torch
import torch.nn.functional as F
import transformers
from torch.export import Dim

NAME = "openai/whisper-tiny"


class Listener(torch.nn.Module):
    """Takes up to 30 s of samples at 16 kHz."""

    def __init__(self) -> None:
        super().__init__()
        self.settings = transformers.WhisperFeatureExtractor.from_pretrained(NAME)
        self.encoder = transformers.WhisperModel.from_pretrained(NAME).encoder
        self.register_buffer("window", torch.hann_window(self.settings.n_fft))
        self.register_buffer("bands", torch.from_numpy(self.settings.mel_filters).float().t())

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        padded = F.pad(samples, (0, self.settings.n_samples - samples.shape[0]))
        n_fft, hop = self.settings.n_fft, self.settings.hop_length
        spectrum = torch.stft(padded, n_fft, hop, window=self.window, return_complex=True)
        levels = (self.bands @ spectrum[:, :-1].abs().square()).clamp_min(1e-10).log10()
        features = (levels.clamp_min(levels.max() - 8) + 4) / 4
        return self.encoder(features[None]).last_hidden_state[0]


@torch.no_grad()
def main(path: str) -> None:
    listener = Listener().eval()
    seconds = torch.arange(48_000) / 16_000
    chirp = (600 * seconds.square()).sin() + torch.randn(48_000) / 50
    length = {0: Dim("samples", max=listener.settings.n_samples - 1)}
    flambeau.compile(listener, (chirp,), dynamic_shapes=(length,)).save(path)

    samples = chirp[:30_000].numpy()
    states = flambeau.load(path)(samples)  # This needs NumPy alone.

    features = listener.settings(samples, sampling_rate=16_000, return_tensors="pt").input_features
    expected = listener.encoder(features).last_hidden_state[0].numpy()
    error = abs(states - expected).max() / abs(expected).max()
    print(f"States of {list(states.shape)}, within {error:.1e} of transformers' own pipeline.")
    if not error <= 1e-3:
        sys.exit("That is too much.")


if __name__ == "__main__":
    main(*sys.argv[1:])
