"""The server's options. Each is a flag of `houghnet serve` and a `HOUGHNET_<OPTION>` variable."""

import sys
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from houghnet.models.spec.names import DEFAULT_MODEL, Device, Precision

MEGABYTE = 1_000_000


def _split(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _supported(workers: int | None) -> int | None:
    if workers not in (None, 1) and sys.platform != "linux":
        raise ValueError("several workers need Linux")
    return workers


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="HOUGHNET_", env_ignore_empty=True, use_attribute_docstrings=True, frozen=True
    )

    model: Annotated[list[str], NoDecode, BeforeValidator(_split)] = [DEFAULT_MODEL]
    """Shipped names, bundles or checkpoints. The first is the default."""
    host: str = "127.0.0.1"
    """The address to listen on. Set an API key before you open it to a network."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on."""
    device: Device = "auto"
    """auto takes a GPU if there is one. Any other choice that is missing stops start-up."""
    precision: Precision | None = None
    """For models that are not yet bundles. By default int8 on a CPU and fp16 on a GPU."""
    workers: Annotated[PositiveInt | None, AfterValidator(_supported)] = None
    """Processes that speak HTTP, decode and encode. By default, enough to keep the device busy."""
    api_key: SecretStr | None = None
    """Ask for this bearer token wherever an image or a result travels, and allow reloads."""
    max_requests: PositiveInt = 128
    """Requests being decoded, queued or run at once. Further ones get 429."""
    max_clips: PositiveInt = 2
    """Clips being run at once. Further ones get 429."""
    max_image_mb: PositiveInt = 100
    """The largest image file."""
    max_clip_mb: PositiveInt = 2000
    """The largest video file."""
    upload_mb: PositiveInt = 4000
    """The bytes of all uploads together. Past it, uploads get 429."""
    upload_seconds: PositiveFloat = 30
    """Headers, or a pause in a body, may take this long, and a body a second more a 100 kB."""
    deadline_seconds: PositiveFloat = 120
    """From the end of the upload to the reply, or from one frame of a clip to the next."""
    votes_seconds: PositiveInt = 600
    """How long a vote id answers."""
    votes_mb: PositiveInt = 256
    """The memory for votes, about 0.6 MB a reply. Past it, the oldest go early."""
    redis_url: SecretStr | None = None
    """Keep votes in Redis or Valkey, so that any replica answers for any id."""
    stream_seconds: PositiveFloat = 60
    """How long an idle stream is remembered."""
    streams_mb: PositiveInt = 256
    """The memory for streams, about 2 MB each. Past it, the longest idle go early."""
