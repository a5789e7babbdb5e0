from .api import adapt, denoise, oracle, predict, solve, tune
from .denoisers.base import Denoiser
from .image.metrics import psnr
from .inference.predictor import Predictor
from .noise.base import Noise
from .noise.models import add_noise
from .study.fine_tuning import evaluate, fine_tune, make_labels

__all__ = [
    "Denoiser",
    "Noise",
    "Predictor",
    "adapt",
    "add_noise",
    "denoise",
    "evaluate",
    "fine_tune",
    "make_labels",
    "oracle",
    "predict",
    "psnr",
    "solve",
    "tune",
]
