"""Compiles a transformers language model into one file, and generates with it. See docs/llm.md."""

from flambeau.llm._llm import LLM
from flambeau.llm._load import compile, load
from flambeau.llm._reply import Logprob, Reply

__all__ = ["LLM", "Logprob", "Reply", "compile", "load"]
