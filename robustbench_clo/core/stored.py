"""The base of typed values that are stored as JSON and hashed into keys."""

from operator import not_

from pydantic import BaseModel, Field

IF_SET = Field(exclude_if=not_)
"""Marks a field that is left out while it is empty, so that adding it to a format changes no earlier key."""


class StoredValue(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """A value stored as JSON. A field's alias is its stored name, which stays fixed if the code renames the field."""
