"""Frozen towers in low precision, checked against fp32."""
