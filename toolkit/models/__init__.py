"""The model study: which format for which tensor, by measured damage, size and speed."""

from .evaluation import Evaluation
from .model import Model, open
from .plan import Plan
from .survey import Survey

__all__ = ["Evaluation", "Model", "Plan", "Survey", "open"]
