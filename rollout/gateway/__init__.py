"""OpenAI's chat API in front of token-level generation."""
