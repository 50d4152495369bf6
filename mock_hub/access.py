"""Who is refused what, in the Hub's own terms."""

from mock_hub.messages import Request, Response, hub_error
from mock_hub.repo import TOKEN, TOKEN_WITHOUT_ACCESS, Repo


def token_of(request: Request) -> str | None:
    header = request.headers.get("Authorization")
    return header and header.removeprefix("Bearer ")


def not_found(request: Request) -> Response:
    """A missing repo and a private one look the same."""
    if token_of(request) is None:
        return hub_error(401, "Invalid username or password.")
    return hub_error(404, "Repository not found", "RepoNotFound")


def refuse_token(request: Request) -> Response | None:
    if token_of(request) in (None, TOKEN, TOKEN_WITHOUT_ACCESS):
        return None
    return hub_error(401, "Invalid credentials in Authorization header")


def refuse_listing(request: Request, repo: Repo) -> Response | None:
    if repo.private and token_of(request) != TOKEN:
        return not_found(request)
    if repo.disabled:
        return hub_error(403, "Access to this resource is disabled.")
    return None


def refuse_files(request: Request, repo: Repo) -> Response | None:
    token = token_of(request)
    if not repo.gated or token == TOKEN:
        return None
    message = f"Access to {repo.type} {repo.id} is restricted."
    return hub_error(401 if token is None else 403, message, "GatedRepo")
