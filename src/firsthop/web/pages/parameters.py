"""Parses the query string of a page, with errors that name the parameter instead of quoting the parser."""

from typing import Annotated

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.web.http import Request

type Offset = Annotated[int, msgspec.Meta(ge=0, le=2**31)]

_REMEDY = "Check that the link was copied whole, or start again from the home page"


def parse_page_query[T: msgspec.Struct](request: Request, schema: type[T]) -> T:
    """Convert the query string of `request` to `schema`. Raises MalformedRequest."""
    try:
        texts = request.parse_query(dict[str, str])
    except MalformedRequest:
        raise MalformedRequest(f"this page’s address cannot be read. {_REMEDY}") from None
    values = {}
    for field in msgspec.structs.fields(schema):
        if field.name in texts:
            try:
                values[field.name] = msgspec.convert(texts[field.name], field.type, strict=False)
            except msgspec.ValidationError:
                value = format_truncated_repr(texts[field.name], 40)
                raise MalformedRequest(
                    f"in this page’s address, “{field.name}” cannot be {value}. {_REMEDY}"
                ) from None
        elif field.required:
            raise MalformedRequest(f"this page’s address has no “{field.name}”. {_REMEDY}")
    return schema(**values)
