"""`houghnet serve`. The values are checked, and the variables read, by `service.settings`."""

from typing import Annotated

from typer import Context, Option

from houghnet.models.errors import HoughNetError
from houghnet.models.spec.names import Device, Precision


def serve(
    context: Context,
    model: Annotated[
        list[str] | None,
        Option(help="A name, bundle or checkpoint. Repeat for more: the first is the default."),
    ] = None,
    host: Annotated[str | None, Option(help="127.0.0.1 by default.")] = None,
    port: Annotated[int | None, Option(help="8000 by default.")] = None,
    device: Annotated[Device | None, Option(help="auto takes a GPU if there is one.")] = None,
    precision: Annotated[Precision | None, Option(help="int8 on a CPU, fp16 on a GPU.")] = None,
    workers: Annotated[
        int | None, Option(help="Processes for HTTP and decoding: several on a GPU by default.")
    ] = None,
) -> None:
    """Serve models over HTTP.

    Every option is also a variable, HOUGHNET_<OPTION>. So are the API key, the limits and the vote
    store: see docs/serving.md.
    """
    from pydantic import ValidationError

    from houghnet.models.spec.record import describe
    from houghnet.service.server import serve
    from houghnet.service.settings import Settings

    given = {name: value for name, value in context.params.items() if value not in (None, ())}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise HoughNetError(f"bad setting: {describe(error)}") from None
    serve(settings)
