"""Views of many scenes, and the names that their outputs go by."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec

from tilewise.storage import listing
from tilewise.storage.stores.location import Location

P = ParamSpec("P")


def path_of(value: Any) -> str | None:
    """Only a name for it: the encoding outlives any arithmetic."""
    if isinstance(value, str | os.PathLike):
        return Location.of(value).url
    source = getattr(value, "encoding", {}).get("source") if hasattr(value, "dims") else None
    return source if isinstance(source, str) else None


def _is_scenes(value: Any) -> bool:
    """A list of numbers is an array, which is refused elsewhere."""
    is_listed = isinstance(value, list | tuple)
    return listing.is_many(value) and (
        not is_listed or all(hasattr(v, "shape") or path_of(v) or hasattr(v, "dims") for v in value)
    )


def for_each(lead: str, *others: str) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """The view is named after its argument `lead`. If that is many scenes it gives a list, and `others` may
    be as many.
    """

    def decorate(view: Callable[P, Any]) -> Callable[P, Any]:
        signature = inspect.signature(view)
        is_starred = signature.parameters[lead].kind is inspect.Parameter.VAR_POSITIONAL

        @functools.wraps(view)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            bound = signature.bind(*args, **kwargs)
            given = dict(enumerate(bound.arguments.get(lead, ()) if is_starred else [bound.arguments[lead]]))
            if not given or not _is_scenes(given[0]):
                result = view(*args, **kwargs)
                if (path := path_of(given.get(0))) is not None:
                    result.encoding["source"] = path
                return result
            results, named = [], {name: bound.arguments[name] for name in others if name in bound.arguments}
            for scene in listing.paired(given | named, bound.arguments.get("storage_options")):
                own = [scene.pop(number) for number in given]
                bound.arguments.update(scene, **{lead: tuple(own) if is_starred else own[0]})
                results.append(call(*bound.args, **bound.kwargs))
            return results

        return call

    return decorate
