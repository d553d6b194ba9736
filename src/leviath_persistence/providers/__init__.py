"""Conversion of an agent's conversation to a model API request, and of the reply to a turn.

No SDK is imported, and no model is called. Each API's module defines only its message format.
`recording` splits a reply into an entry and a template, `reply_templates` rebuilds the reply, and
`requests` selects the form of each turn.
"""

from leviath_persistence.providers import anthropic, openai, responses

__all__ = ["anthropic", "openai", "responses"]
