"""The network that a card describes."""

from houghnet.models.families.detr import DetrNet
from houghnet.models.families.generators import GeneratorNet
from houghnet.models.families.houghnet import HoughNet
from houghnet.models.families.uoi_hosts.network import HostNet
from houghnet.models.network import Network
from houghnet.models.spec.card import Card


def build(card: Card) -> Network:
    """Untrained, but for the weights that are borrowed and never stored."""
    kinds = {"detr": DetrNet, "paper": HoughNet, "host": HostNet, "generator": GeneratorNet}
    return kinds[card.architecture.family](card)
