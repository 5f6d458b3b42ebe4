"""The coalitions that KernelSHAP evaluates."""
