"""Bytes to results, without torch."""

from houghnet.inference.detector import Detector
from houghnet.inference.result import Result
from houghnet.inference.streams import Stream
from houghnet.inference.translator import Translator

__all__ = ["Detector", "Result", "Stream", "Translator"]
