"""The inference gateway: queries come in, each share's backend runs, and only the combined answer leaves."""

from bulwarq.arguments.extras import needs_extra

with needs_extra("serve"):
    from bulwarq.serve.gateway import create_app
    from bulwarq.serve.guards import Limits
    from bulwarq.serve.server import Server

__all__ = ["Limits", "Server", "create_app"]
