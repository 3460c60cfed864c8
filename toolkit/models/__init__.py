"""The model study: which format for which tensor, by measured damage, size and speed."""

from .model import Model, open
from .plan import Plan
from .survey import Survey

__all__ = ["Model", "Plan", "Survey", "open"]
