"""Between text and token ids. Only prompts are ever encoded, never what the model wrote."""

from collections.abc import Sequence
from typing import Any

import jinja2

from schemas.config import ModelConfig
from schemas.errors import InputError, TaskError
from schemas.messages import Message


class Chat:
    def __init__(self, model: ModelConfig) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the tokenizer of {model.path}: {error}") from None
        if model.chat_template:
            self.tokenizer.chat_template = model.chat_template
        self.template_kwargs = model.chat_template_kwargs

    def render(
        self, prompt: str | list[Message], tools: list[dict[str, Any]] | None = None
    ) -> list[int]:
        """The ids after which the assistant speaks."""
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            if not isinstance(prompt, str):
                raise TaskError(
                    "The prompt is a conversation, and the tokenizer has no chat template. "
                    "Set model.chat_template."
                )
            has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            return list(tokenizer.encode(prompt, add_special_tokens=not has_bos))
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            text = tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=True,
                **self.template_kwargs,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TaskError(f"The chat template refused the prompt: {error}") from None
        # The template writes its own BOS where the model wants one.
        return list(tokenizer.encode(text, add_special_tokens=False))

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(
            self.tokenizer.decode(
                token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )
