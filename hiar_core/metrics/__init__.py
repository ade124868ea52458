"""Measures of long video: how far it drifts, and how much it moves."""

from .chart import plot
from .learned import Learned, load_statistic
from .report import Report, measure

__all__ = ["Learned", "Report", "load_statistic", "measure", "plot"]
