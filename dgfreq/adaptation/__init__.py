"""Test-time adaptation of a trained model. Importing this package registers the adapters."""

from dgfreq.adaptation.amplitude import Amplitude, FeatureAmplitude
from dgfreq.adaptation.base import Adapter
from dgfreq.adaptation.norms import AdaBN, Tent
from dgfreq.adaptation.t3a import T3A

__all__ = ["T3A", "AdaBN", "Adapter", "Amplitude", "FeatureAmplitude", "Tent"]
