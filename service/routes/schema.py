"""OpenAPI for routes that read their own body, as they must to refuse one before it is sent."""

from typing import Any

from houghnet.inference.options import Options

FILE = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}


def upload(options: type[Options] | None, first: str, **others: Any) -> dict[str, Any]:
    """A multipart body whose file `first` may also be the raw body, and options in the query."""
    form = {"type": "object", "properties": {first: FILE, **others}, "required": [first]}
    content = {
        "multipart/form-data": {"schema": form},
        "application/octet-stream": {"schema": FILE},
    }
    fields = options.model_json_schema()["properties"] if options else {}
    return {
        "requestBody": {"required": True, "content": content},
        "parameters": [
            {
                "name": name,
                "in": "query",
                "explode": False,
                "description": schema.pop("description", ""),
                "schema": schema,
            }
            for name, schema in fields.items()
        ],
    }
