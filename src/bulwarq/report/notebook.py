"""Results as a notebook shows them."""

from bulwarq.report.html import render
from bulwarq.results.audit import AuditRecord
from bulwarq.results.base import Result
from bulwarq.results.certification import Certification, SmoothedCertification
from bulwarq.results.evaluation import Evaluation, Transfer
from bulwarq.results.study import Study
from bulwarq.results.theft import TheftAudit
from bulwarq.results.training import History

_VIEWS: dict[type[Result], str] = {
    AuditRecord: "audit",
    Evaluation: "evaluation",
    Certification: "proof",
    SmoothedCertification: "smoothed",
    TheftAudit: "theft",
    Transfer: "transfer",
    History: "history",
    Study: "study",
}


def fragment(result: Result) -> str:
    """Return HTML whose styles touch nothing around it."""
    view = next(name for kind, name in _VIEWS.items() if isinstance(result, kind))
    return render("notebook.html", view=view, result=result)
