"""Twenty varied JSON schemas, each with a request that it suits, and their independent check."""

import datetime
import enum
import json
import uuid
from typing import Annotated, Literal

import jsonschema
from pydantic import BaseModel, Field


class Size(enum.StrEnum):
    SMALL = "small"
    LARGE = "große"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "hound"]
    size: Size
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=20)
    pet: Cat | Dog = Field(discriminator="kind")
    nickname: str | None = Field(None, deprecated=True)


class Meeting(BaseModel):
    id: uuid.UUID
    day: datetime.date
    starts: datetime.datetime
    place: tuple[float, float]


def record(**properties):
    fields = {"properties": properties, "required": list(properties)}
    return {"type": "object", **fields, "additionalProperties": False}


def array(items, **limits):
    return {"type": "array", "items": items, **limits}


def string(**limits):
    return {"type": "string", **limits}


def integer(**limits):
    return {"type": "integer", **limits}


TREE = record(value=integer(), children=array({"$ref": "#"}, maxItems=2))
SCHEMAS = {
    "a person": record(name=string(), age=integer(minimum=0, maximum=120)),
    "a pet's owner": Owner,
    "a meeting": Meeting,
    "a small tree of numbers": TREE,
    "three colours": array(string(maxLength=12), minItems=3, maxItems=3),
    "any object": {"type": "object"},
    "a verdict": {"enum": ["yes", 'a "maybe"', "否", None, 3, [1, 2], {"a": True}]},
    "a price": record(
        amount={"type": "number", "exclusiveMinimum": -1.5, "maximum": 99.25},
        cents=integer(multipleOf=5, minimum=-20, exclusiveMaximum=100),
    ),
    "a product code": record(code=string(pattern=r"^[A-Z]{2}-\d{3}$"), note=string(pattern="a")),
    "a host": record(address=string(format="ipv4"), contact=string(format="email", maxLength=30)),
    "a pair": {"type": "array", "prefixItems": [string(), {"type": "boolean"}], "items": False},
    "scores by name": {
        "type": "object",
        "additionalProperties": integer(),
        "propertyNames": {"type": "string"},
        "minProperties": 1,
        "maxProperties": 3,
    },
    "headers": {
        "type": "object",
        "patternProperties": {"^x-[a-z]{1,5}$": string(maxLength=8)},
        "additionalProperties": False,
    },
    "a setting": record(value={"anyOf": [integer(), string(maxLength=5), {"type": "null"}]}),
    "a shape": {
        "oneOf": [
            record(shape={"const": "circle"}, radius={"type": "number", "minimum": 0}),
            record(shape={"const": "square"}, side=integer(format="uint8")),
        ]
    },
    "a book": {
        "allOf": [
            {"type": "object", "properties": {"title": string()}, "required": ["title"]},
            {"properties": {"year": integer(minimum=1450, maximum=2030)}, "required": ["year"]},
        ]
    },
    "a profile": {
        "type": "object",
        "properties": {"bio": {"type": ["string", "null"]}, "tags": array(string(), maxItems=2)},
        "additionalProperties": False,
    },
    "a journey": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"city": record(name=string(minLength=2, maxLength=15))},
        **record(start={"$ref": "#/definitions/city"}, end={"$ref": "#/definitions/city"}),
    },
    "a matrix": array(array(integer(minimum=0, maximum=9), minItems=2, maxItems=2), maxItems=2),
    "odd keys": record(**{"</s>": {"type": "boolean"}, "not": {"const": "é\n"}, "": integer()}),
}


def validate(text, schema):
    if isinstance(schema, type):
        schema.model_validate_json(text)
        schema = schema.model_json_schema()
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
