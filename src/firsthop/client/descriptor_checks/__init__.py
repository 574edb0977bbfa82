"""Verifies a descriptor's signatures against the caller's `Trust`. Embedded keys are never trusted."""

from firsthop.client.descriptor_checks.results import Finding, VerificationResult
from firsthop.client.descriptor_checks.trust import Trust
from firsthop.client.descriptor_checks.verifier import DescriptorVerifier, verify_descriptor

__all__ = ["DescriptorVerifier", "Finding", "Trust", "VerificationResult", "verify_descriptor"]
