"""Takes a reply apart into its reasoning, its answer and its tool calls.

No family has a parser of its own. probe.py finds a model's format by rendering its chat template,
and response_template.py reads a format that the tokenizer states. parser.py then follows a reply
as it streams, and lark.py writes a grammar that holds a reply to the format.
"""
