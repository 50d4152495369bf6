"""From one definition of a command to its blocking and its async function."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, get_args

from fetchsafe.core.events import OnEvent
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import Session, open_session

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class OnLoop(Generic[R]):
    """A call whose work is a coroutine."""

    settings: Settings
    progress: OnEvent | None
    work: Callable[[Session], Awaitable[R]]

    def block(self, session: Session) -> R:
        return session.loop.call(self.work, session)

    async def run(self, session: Session) -> R:
        return await self.work(session)


@dataclass(frozen=True)
class InThread(Generic[R]):
    """A call whose work is bound by the disk. It blocks its thread, and turns to the loop only for the network."""

    settings: Settings
    progress: OnEvent | None
    work: Callable[[Session], R]

    def block(self, session: Session) -> R:
        return self.work(session)

    async def run(self, session: Session) -> R:
        from fetchsafe.runtime.workers import workers

        return await workers().run("check", functools.partial(self.work, session))


def blocking(prepare: Callable[P, OnLoop[R] | InThread[R]]) -> Callable[P, R]:
    def function(*args: P.args, **kwargs: P.kwargs) -> R:
        call = prepare(*args, **kwargs)
        with open_session(call.settings, call.progress) as session:
            return call.block(session)

    return _named(function, prepare, "")


def awaitable(prepare: Callable[P, OnLoop[R] | InThread[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
    async def function(*args: P.args, **kwargs: P.kwargs) -> R:
        from fetchsafe.commands.async_session import run_in_session

        call = prepare(*args, **kwargs)
        return await run_in_session(call.settings, call.progress, call.run)

    return _named(function, prepare, "a")


def _named(function: F, prepare: Callable[..., object], prefix: str) -> F:
    """So that `help`, `inspect` and `pickle` see an ordinary function."""
    signature = inspect.signature(prepare)
    [result] = get_args(signature.return_annotation)
    function.__name__ = function.__qualname__ = prefix + prepare.__name__.lstrip("_")
    function.__module__, function.__doc__ = prepare.__module__, prepare.__doc__
    function.__annotations__ = prepare.__annotations__ | {"return": result}
    vars(function)["__signature__"] = signature.replace(return_annotation=result)
    return function
