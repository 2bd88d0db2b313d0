"""The main job: one call that puts every question to a model, and one result."""

from bulwarq.auditing.entry import audit
from bulwarq.auditing.result import Audit
from bulwarq.auditing.spans import relative_threat

__all__ = ["Audit", "audit", "relative_threat"]
