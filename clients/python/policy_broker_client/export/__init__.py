"""Turns a trained policy into an ONNX file that the broker serves."""

from policy_broker_client.extras import require_extra

require_extra("export", "torch", "onnx", "onnxscript")

from policy_broker_client.errors import ExportError  # noqa: E402
from policy_broker_client.export.pipeline import export_policy  # noqa: E402

__all__ = ["ExportError", "export_policy"]
