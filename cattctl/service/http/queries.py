"""Refusing a query of which FastAPI would drop a part without a word."""

from fastapi import HTTPException, Request

from cattctl.service.http.schemas import ByPath

MAY_REPEAT = ("models",)


async def each_once(request: Request) -> None:
    """Refuse a parameter that is given twice, since only its last value would count."""
    seen = set()
    for name, _ in request.query_params.multi_items():
        if name in seen and name not in MAY_REPEAT:
            raise HTTPException(422, f"query.{name:.80}: Give it only once")
        seen.add(name)


async def none_of_the_body(request: Request) -> None:
    """Refuse a field of the body in the query, where an upload has it. A frozen section would pass for routine."""
    for name in ByPath.model_fields:
        if name in request.query_params:
            raise HTTPException(422, f"query.{name}: With a path, put it in the JSON body")
