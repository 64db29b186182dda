"""What a caller can ask for. The HTTP routes, the commands and `Detector` share these."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError

from houghnet.models.card import Card
from houghnet.models.errors import InputError
from houghnet.models.names import Task
from houghnet.models.record import Record, describe


def _split(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


class Options(Record):
    tasks: Annotated[tuple[Task, ...], BeforeValidator(_split)] = ("boxes",)
    """A comma list. Boxes always come, and a task that is not asked for costs nothing."""
    threshold: float | None = Field(default=None, ge=0, le=1)
    """The lowest score returned. By default, the model's own best-F1 value."""
    max_detections: int = Field(default=100, ge=1, le=1000)
    """One pass finds at most 100. Tiles can find more."""
    classes: Annotated[tuple[str, ...], BeforeValidator(_split)] = ()
    """A comma list of the labels to keep. By default, all."""
    size: int | None = None
    """The long side of the network's input: one of the model's sizes."""
    tile: bool = False
    """Also look through overlapping tiles, for small objects in large photos."""
    explain: bool = True
    """Keep what vote maps are made from."""

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            known = ", ".join(cls.model_fields)
            raise InputError(f"bad option: {describe(error)}. The options are {known}") from None

    def check(self, card: Card) -> None:
        """Refuse what this model cannot do."""
        for what, asked, offered in (
            ("task", self.tasks, card.tasks),
            ("size", () if self.size is None else (self.size,), card.sizes),
            ("class", self.classes, [category.name for category in card.categories]),
        ):
            for value in asked:
                if value not in offered:
                    choices = ", ".join(map(str, offered))
                    raise InputError(f"{card.name} has no {what} {value!r}. It has: {choices}")
