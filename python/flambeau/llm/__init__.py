"""Compiles a transformers decoder onto the paged cache, and generates with it. See docs/llm.md."""

from flambeau.llm._llm import LLM
from flambeau.llm._load import compile

__all__ = ["LLM", "compile"]
