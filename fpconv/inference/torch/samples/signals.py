"""Generated pictures and sound. They have the statistics of real ones, which white noise lacks."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Of the sky at the top and at the horizon, the sun, the land and the walls.
_COLOURS = np.array(
    [
        [(0.2, 0.4, 0.85), (0.8, 0.9, 1), (1, 1, 0.9), (0.3, 0.55, 0.2), (0.95, 0.93, 0.88)],
        [(0.15, 0.1, 0.35), (1, 0.55, 0.2), (1, 0.85, 0.4), (0.25, 0.2, 0.25), (0.6, 0.3, 0.2)],
    ]
)
# The first three formants of five vowels, in Hz.
_VOWELS = np.array(
    [(730, 1090, 2440), (530, 1840, 2480), (270, 2290, 3010), (570, 840, 2410), (300, 870, 2240)]
)


def picture(which: int, height: int, width: int) -> Floats:
    """A landscape with houses, as rows of RGB from 0 to 1."""
    random = np.random.default_rng(which)
    top, horizon, sun, land, wall = _COLOURS[which]
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    image = top + (horizon - top) * np.minimum(2 * y, 1)[..., None]
    image += 0.25 * np.maximum(_texture(random, height, width, 1.6), 0)[..., None]
    image[np.hypot(x - random.uniform(0.2, 0.8), y - 0.2) < 0.07] = sun
    for ridge, light in ((0.45, 1.2), (0.6, 0.9), (0.78, 0.6)):
        below = y > ridge + 0.05 * _texture(random, height, width, 2)[0]
        grain = 1 + 0.25 * _texture(random, height, width, 1)
        image[below] = (light * land * grain[..., None])[below]
    for middle, floor in random.uniform((0.1, 0.65), (0.9, 0.95), (4, 2)):
        across, up = abs(x - middle), floor - y
        image[(across < 0.06) & (up > 0) & (up < 0.09)] = wall
        image[(up >= 0.09) & (up < 0.16 - across)] = (0.5, 0.12, 0.1)
        image[(abs(across - 0.03) < 0.012) & (abs(up - 0.05) < 0.015)] = which * sun
    clipped: Floats = image.clip(0, 1).astype(np.float32)
    return clipped


def _texture(random: np.random.Generator, height: int, width: int, slope: float) -> Floats:
    """Noise whose amplitude falls with frequency, as that of photographs does."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    spectrum = np.fft.rfft2(random.standard_normal((height, width))) / frequency**slope
    noise = np.fft.irfft2(spectrum, (height, width))
    scaled: Floats = noise / (noise.std() or 1)
    return scaled


def speech(which: int, rate: int, seconds: float) -> Floats:
    """Syllables of a hiss and a vowel, in a low voice or a high one, over a room's noise."""
    random = np.random.default_rng(which)
    time = np.arange(int(rate * seconds)) / rate
    syllable, within = np.divmod(4 * time, 1)
    count = int(4 * seconds) + 2
    pitch = (115, 205)[which] * (1 + 0.12 * np.sin(3 * time) - 0.04 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    vowels = _VOWELS[random.integers(len(_VOWELS), size=count)]
    formants = [np.interp(4 * time, np.arange(count) + 0.6, column) for column in vowels.T]
    voice = np.zeros_like(time)
    for harmonic in range(1, int(min(rate / 2, 4000) / pitch.max())):
        gain = sum(1 / (1 + ((harmonic * pitch - formant) / 90) ** 2) for formant in formants)
        voice += gain / harmonic * np.sin(harmonic * phase)
    voice *= np.sin(np.pi * np.clip((within - 0.2) / 0.8, 0, 1)) / abs(voice).max()
    hiss = 0.04 * np.diff(random.standard_normal(time.size + 1)) * (within < 0.2)
    loudness = random.choice([0, 0.3, 0.5, 0.6, 0.7], count)[syllable.astype(int)]
    sound = loudness * (voice + hiss) + 0.002 * random.standard_normal(time.size)
    samples: Floats = sound.astype(np.float32)
    return samples
