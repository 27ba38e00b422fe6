"""Compiles a transformers model of text or speech into one file, and runs it. See docs/llm.md."""

from flambeau.llm._llm import LLM
from flambeau.llm._load import compile, load
from flambeau.llm._parsing.tools import ToolCall
from flambeau.llm._reply import Logprob, Reply
from flambeau.llm._speech import Segment

__all__ = ["LLM", "Logprob", "Reply", "Segment", "ToolCall", "compile", "load"]
