"""Prefill attention, and the parts for an attention kernel of your own."""

from .call import attention
from .problem import AttentionConfig
from .softmax import KeyMask, OnlineSoftmax, Scoring, correct

__all__ = ["AttentionConfig", "KeyMask", "OnlineSoftmax", "Scoring", "attention", "correct"]
