"""git-lfs's batch route, which gives the URLs of many LFS files at once."""

import json
from typing import Any

from mock_hub.cdn import Cdn
from mock_hub.messages import Request, Response, json_response
from mock_hub.repo import Repo

MEDIA_TYPE = "application/vnd.git-lfs+json"
_MOST_OBJECTS = 1000
_URL_LIFETIME = 3600


def answer_batch(request: Request, repo: Repo, cdn: Cdn) -> Response:
    if request.method != "POST":
        return _response({"message": "Method not allowed"}, 405)
    if not all(request.headers.get(name, "").startswith(MEDIA_TYPE) for name in ("Accept", "Content-Type")):
        return _response({"message": f"Accept and Content-Type must be {MEDIA_TYPE}"}, 406)
    try:
        asked = json.loads(request.body)
        objects = [(str(each["oid"]), int(each["size"])) for each in asked["objects"]]
        is_download = asked["operation"] == "download" and "basic" in asked.get("transfers", ["basic"])
    except (ValueError, TypeError, KeyError):
        return _response({"message": "Not a batch request"}, 422)
    if not is_download:
        return _response({"message": "Only basic downloads are served"}, 422)
    if len(objects) > _MOST_OBJECTS:
        return _response({"message": "Too many objects"}, 413)
    return _response({"transfer": "basic", "objects": [_object(request, repo, cdn, *each) for each in objects]})


def _object(request: Request, repo: Repo, cdn: Cdn, oid: str, size: int) -> dict[str, Any]:
    path, blob = repo.lfs_objects.get(oid, (None, None))
    if blob is None or blob.size != size:
        return {"oid": oid, "size": size, "error": {"code": 404, "message": "Object does not exist"}}
    download = {"href": cdn.sign(blob, request, path), "expires_in": _URL_LIFETIME}
    return {"oid": oid, "size": size, "authenticated": True, "actions": {"download": download}}


def _response(document: dict[str, Any], status: int = 200) -> Response:
    response = json_response(document, status)
    response.headers["Content-Type"] = MEDIA_TYPE
    return response
