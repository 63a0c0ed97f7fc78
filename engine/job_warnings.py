"""The codes in a result's `warnings`. A job with a warning has run, but perhaps not as its author meant."""

from typing import Literal

WarningCode = Literal[
    "tools_ignored",
    "template_variable_ignored",
    "already_answered",
    "column_ignored",
    "chat_markers_cut",
    "truncated_tokens_estimated",
]

EXPLANATIONS: dict[WarningCode, str] = {
    "tools_ignored": (
        "The model's chat template has no place for tools, so the model did not see them."
        " Use a model that supports tools, or describe them in a message."
    ),
    "template_variable_ignored": (
        "The model's chat template does not use reasoning_effort or a key of chat_template_kwargs, so that had no"
        " effect. Check the name against the template."
    ),
    "already_answered": (
        "The conversation ends with an assistant's message, and the model wrote a second answer after it."
        " To replace that message, pass --drop-last-answer. To extend it, set continue_final_message."
    ),
    "column_ignored": (
        "A column looks like part of the request, such as lora_request, but had no effect and was only kept as data."
        " The warning at enqueue, or --dry-run, names it."
    ),
    "chat_markers_cut": (
        "truncate_prompt_tokens leaves no room for the chat template's own text, so the model saw only the last tokens"
        " of the conversation. Raise truncate_prompt_tokens."
    ),
    "truncated_tokens_estimated": (
        "The prompt was so far beyond the context that only its end was tokenised, so truncated_tokens is an estimate."
        " For an exact number, shorten the prompt to 500,000 bytes."
    ),
}
"""What each code means, and what to do about it."""
