"""Detection that can show why it saw what it saw.

>>> from houghnet import Detector
>>> Detector()("street.jpg").boxes
"""

from importlib import import_module
from typing import TYPE_CHECKING

# A subpackage's first import binds its name here, so it comes before the function of that name.
import houghnet.export  # noqa: F401
from houghnet.models.errors import HoughNetError, InputError
from houghnet.workflows import evaluate, export, train

__version__ = "0.4.0"
__all__ = [
    "Detector",
    "HoughNetError",
    "InputError",
    "Result",
    "Stream",
    "Translator",
    "__version__",
    "evaluate",
    "export",
    "track",
    "train",
]

if TYPE_CHECKING:
    from houghnet.inference import Detector, Result, Stream, Translator, track
else:

    def __getattr__(name):
        """The classes are imported when first used, so that `houghnet --help` is instant."""
        if name not in __all__:
            raise AttributeError(f"module 'houghnet' has no attribute {name!r}")
        return getattr(import_module("houghnet.inference"), name)

    def __dir__():
        return __all__
