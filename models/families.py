"""The network that a card describes."""

from houghnet.models.base import Network
from houghnet.models.card import Card
from houghnet.models.generators import GeneratorNet
from houghnet.models.hosts.network import HostNet
from houghnet.models.network import HoughNet
from houghnet.models.paper import PaperNet


def build(card: Card) -> Network:
    """Untrained, but for the weights that are borrowed and never stored."""
    kinds = {"detr": HoughNet, "paper": PaperNet, "host": HostNet, "generator": GeneratorNet}
    return kinds[card.architecture.family](card)
