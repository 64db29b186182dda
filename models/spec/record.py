"""The base of everything that is stored as JSON or TOML."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Record(BaseModel):
    """Immutable, and a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


def describe(error: ValidationError) -> str:
    """One line that names each field at fault."""
    problems = []
    for problem in error.errors():
        unknown = problem["type"] == "extra_forbidden"
        message = "unknown name" if unknown else problem["msg"].removeprefix("Value error, ")
        place = ".".join(map(str, problem["loc"]))
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)
