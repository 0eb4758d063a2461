"""Turns our guidance on and off in an ordinary pipeline of diffusers."""

from contextlib import AbstractContextManager, ExitStack
from functools import cache, wraps
from typing import Any

from icfg.diffusion import Guidance
from icfg.interop.guided_call import GuidedCall, require_guidable
from icfg.interop.limits import require_served_class
from icfg.runtime.errors import require


def use_icfg(pipeline: Any, guidance: Guidance | None) -> AbstractContextManager[object]:
    """Make the next calls of a Stable Diffusion or SDXL pipeline of diffusers use `guidance`.

    It replaces any guidance that was set before, and None gives the pipeline its own CFG back. In a `with` statement,
    the change lasts until the end of the block.
    """
    require_served_class(_original_class(pipeline))
    if guidance is not None:
        require(isinstance(guidance, Guidance), f"use_icfg takes a Guidance or None, not {type(guidance).__name__}")
        require_guidable(pipeline, guidance)
    undo = ExitStack()
    undo.callback(_set_guidance, pipeline, vars(pipeline).get("_icfg_guidance"))
    _set_guidance(pipeline, guidance)
    return undo


def _original_class(pipeline: Any) -> type:
    return vars(type(pipeline)).get("_icfg_original", type(pipeline))


def _set_guidance(pipeline: Any, guidance: Guidance | None) -> None:
    original = _original_class(pipeline)
    if guidance is None:
        pipeline.__class__ = original
        vars(pipeline).pop("_icfg_guidance", None)
    else:
        pipeline.__class__ = _guided_class(original)  # Python looks for `__call__` in the class, not in the object.
        pipeline._icfg_guidance = guidance


@cache
def _guided_class(original: Any) -> type:
    """Return a subclass whose calls are guided. It has the original's name, which `save_pretrained` writes."""

    @wraps(original.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        guidance = vars(self).get("_icfg_guidance")
        if guidance is None:  # This is a new pipeline, which was made from the class of a guided one.
            return original.__call__(self, *args, **kwargs)
        return GuidedCall(self, guidance, original.__call__).run(*args, **kwargs)

    def reduce(self: Any) -> tuple[object, ...]:  # pickle cannot find this class by its name.
        return _blank_pipeline, (original,), vars(self)

    members = {"__call__": call, "__reduce__": reduce, "__module__": original.__module__, "_icfg_original": original}
    return type(original.__name__, (original,), members)


def _blank_pipeline(original: type) -> object:
    return object.__new__(_guided_class(original))
