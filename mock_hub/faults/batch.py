"""Answers of the batch route that mislead, and trouble with the URLs that it gives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mock_hub.messages import Request, Response
from mock_hub.rules import Fault, Stage

Objects = list[dict[str, Any]]


def edit_objects(edit: Callable[[Objects], Any]) -> Fault:
    """Answer with what `edit` makes of a batch's objects."""

    def strike(request: Request, response: Response) -> None:
        media_type = response.headers["Content-Type"]
        response.set_json({**response.document, "objects": edit(response.document["objects"])})
        response.headers["Content-Type"] = media_type

    def applies(request: Request, response: Response) -> bool:
        return isinstance(response.document, dict) and "objects" in response.document

    return Fault("edit_objects", Stage.RESHAPE, strike, ("batch",), applies)


def edit_actions(**fields: Any) -> Fault:
    """Set fields of every download action, such as `href`, `header` or `expires_in`."""

    def edit(each: dict[str, Any]) -> dict[str, Any]:
        return {**each, "actions": {"download": each["actions"]["download"] | fields}} if "actions" in each else each

    return edit_objects(lambda objects: [*map(edit, objects)])


def refuse_objects(every: int = 1) -> Fault:
    """Give each `every`th object an error in place of its URL."""

    def refused(each: dict[str, Any]) -> dict[str, Any]:
        return {"oid": each["oid"], "size": each["size"], "error": {"code": 404, "message": "Object does not exist"}}

    return edit_objects(lambda objects: [each if at % every else refused(each) for at, each in enumerate(objects)])


def swap_urls() -> Fault:
    """Give each object the URL of the next."""

    def swap(objects: Objects) -> Objects:
        following = objects[1:] + objects[:1]
        return [{**other, "oid": each["oid"]} for each, other in zip(objects, following, strict=True)]

    return edit_objects(swap)


def on_batch_urls(fault: Fault) -> Fault:
    """Let a fault strike only the URLs that the batch route gave, and spare those from resolve."""

    def applies(request: Request, response: Response) -> bool:
        return request.query.get("via") == "batch" and fault.applies(request, response)

    return replace(fault, routes=("content",), applies=applies)
