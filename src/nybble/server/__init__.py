"""The OpenAI protocol over HTTP."""
