"""Bytes to results, without torch."""

from houghnet.inference.detector import Detector
from houghnet.inference.result import Result
from houghnet.inference.translator import Translator
from houghnet.inference.video.pipeline import track
from houghnet.inference.video.streams import Stream

__all__ = ["Detector", "Result", "Stream", "Translator", "track"]
